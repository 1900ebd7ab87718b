#include "ops/attention/extras.h"

#include "engine/core/stream.h"
#include "ops/attention/extras_body.h"

namespace soybean {

ScoreExtras::ScoreExtras(const AttentionTile& tile, WorkspaceLayout& layout, Loops loops)
    : scale_(static_cast<float>(tile.settings.scale.value())),
      cap_(static_cast<float>(tile.settings.cap)),
      loops_(loops) {
  const int64_t rows = tile.has_bias ? tile.samples.size() * tile.heads() * tile.queries.size() : 0;
  bias_elements_ = rows * tile.keys;
  shifts_ = layout.add(rows);
}

void ScoreExtras::begin(const AttentionTile::Named& named, const KernelArgs& args) const {
  if (named.dbias != nullptr) args.stream->apply(BoxOp::run(named.dbias, bias_elements_));
}

void ScoreExtras::apply(const ScoreBlock& block, Grid grid, const Operands& operands, const AttentionTile::Named& named,
                        const KernelArgs& args) const {
  constexpr ElementType kType = ElementType::Float32;
  auto* scores = const_cast<float*>(operands.inputs[0]);
  if (cap_ > 0) loops_.run_elementwise(CappedScores{cap_, scale_ / cap_}, grid, kType, {{scores}, {scores}}, args);
  if (named.bias == nullptr) return;
  loops_.run_elementwise(BiasedScores{{block.rows, scale_}}, grid, kType, {{scores, named.bias}, {scores}}, args);
  // A bias may lower a whole row so far that its lse would lose the sum.
  loops_.run_row_reduction(ScoreSums{block}, grid, kType, {operands.inputs, {shifts_.in(args)}}, args);
  loops_.run_elementwise(ShiftedScores{block.rows}, grid, kType, {{scores, shifts_.in(args)}, {scores}}, args);
}

void ScoreExtras::pass_gradient(const ScoreBlock& block, Grid grid, ConstElementPointer gradient,
                                const AttentionTile::Named& named, const KernelArgs& args) const {
  if (named.dbias == nullptr) return;
  loops_.run_elementwise(BiasGradient{{block.rows, scale_}}, grid, gradient.type,
                         {{gradient.as<float>()}, {named.dbias}}, args);
}

std::unique_ptr<Kernel> with_sinks(std::unique_ptr<Kernel> plain, const AttentionTile& shape, const Tile& tile,
                                   Loops loops) {
  const SinkRows rows{shape.queries.size(), shape.heads(), shape.width};
  const Grid sums{shape.samples.size() * rows.heads, rows.queries};
  const Grid outputs = checked_grid(sums.elements(), rows.width);
  const int64_t bytes = plain->workspace_bytes();
  const auto run = [=, type = tile.type, sinks = tile.inputs.size() - 1,
                    inner = std::shared_ptr<Kernel>(std::move(plain))](const KernelArgs& args) {
    inner->run(args);
    Operands operands{{args.outputs[0], args.outputs[1], args.inputs[sinks]}, {args.outputs[0]}};
    loops.run_elementwise(SunkOutputs{rows}, outputs, type, operands, args);
    operands.outputs[0] = args.outputs[1];
    loops.run_elementwise(SunkSums{rows}, sums, ElementType::Float32, operands, args);
  };
  return make_kernel(run, bytes);
}

Tensor sink_gradient(Tensor o, Tensor lse, Tensor sinks, Tensor dy) {
  const int64_t width = o.shape()[2] / sinks.shape()[0];
  Signature signature("o[n,t,(g,r,d)], lse[n,(g,r),t], sinks[(g,r)], do[n,t,(g,r,d)] -> dsinks[(g,r)]");
  for (const char* operand : {"lse", "sinks", "dsinks"}) signature.type(operand, ElementType::Float32);
  const auto kernel = [=](const Tile& tile, Loops loops) {
    const SinkGradient body{{tile.inputs[1].size(2), tile.inputs[1].size(1), width}};
    return loops.column_sums(body, checked_grid(tile.inputs[1].size(0) * body.queries, body.heads), 1, tile.type);
  };
  return apply_loops("sink gradient", signature.any_float(), {o, lse, sinks, dy}, kernel).front();
}

}  // namespace soybean
