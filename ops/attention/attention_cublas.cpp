#include <algorithm>

#include "engine/core/box_op.h"
#include "engine/core/stream.h"
#include "engine/device/cuda/cuda_context.h"
#include "ops/attention/extras.h"

namespace soybean {

namespace {

/// A batch of products must lie at even distances, which samples and heads together do not. So the operands are copied
/// into the workspace as [samples, heads, positions, width]. The heads of a group are then rows of one product.
class BatchedAttention final : public Kernel {
 public:
  BatchedAttention(const AttentionTile& tile, ElementType type, CudaContext& context)
      : tile_(tile),
        type_(type),
        loops_(&context),
        queries_(std::min<int64_t>(tile.queries.size(), kMostQueriesOnGpu)) {
    const int64_t room = std::min(context.workspace_limit(), kAttentionWorkspaceBytes);
    while (queries_ > 16 && lay_out(1).layout.bytes() > room) queries_ /= 2;
    const int64_t most = std::clamp<int64_t>(room / lay_out(1).layout.bytes(), 1, tile.samples.size());
    samples_ = divide_up(tile.samples.size(), divide_up(tile.samples.size(), most));
    buffers_ = lay_out(samples_);
  }

  int64_t workspace_bytes() const override { return buffers_.layout.bytes(); }

  void run(const KernelArgs& args) override {
    const AttentionTile::Named t = tile_.name(args, type_);
    loops_.run_elementwise(KeyLabels{tile_.keys}, {tile_.samples.size(), padded_keys()}, ElementType::Float32,
                           {{t.mask, t.segments}, {buffers_.labels.in(args)}}, args);
    buffers_.extras.begin(t, args);
    for (int64_t first = 0; first < tile_.samples.size(); first += samples_) {
      const Range samples{first, std::min(first + samples_, tile_.samples.size())};
      copy(Way::In, t.k, samples, {0, tile_.keys}, tile_.groups.size(), typed(buffers_.k, args), args);
      copy(Way::In, t.v, samples, {0, tile_.keys}, tile_.groups.size(), typed(buffers_.v, args), args);
      for (const Region sums : {buffers_.dk, buffers_.dv}) {
        if (tile_.is_gradient) args.stream->apply(BoxOp::run(sums.in(args), key_elements(samples.size())));
      }
      for (int64_t position = tile_.queries.begin; position < tile_.queries.end; position += queries_) {
        const Block block = block_of(samples, {position, std::min(position + queries_, tile_.queries.end)});
        tile_.is_gradient ? backward(block, t, args) : forward(block, t, args);
      }
      if (!tile_.is_gradient) continue;
      copy(Way::Out, t.dk, samples, {0, tile_.keys}, tile_.groups.size(), buffers_.dk.in(args), args);
      copy(Way::Out, t.dv, samples, {0, tile_.keys}, tile_.groups.size(), buffers_.dv.in(args), args);
    }
  }

 private:
  using Region = WorkspaceLayout::Region;
  enum class Way { In, Out };
  /// Tensor cores want rows of a multiple of this many elements.
  static constexpr int64_t kRowMultiple = 8;

  struct Buffers {
    WorkspaceLayout layout;
    Region labels, k, v, q, dy, result, weights, score_gradients;
    /// These are float32.
    Region scores, weight_gradients, dots, dk, dv;
    ScoreExtras extras;
  };

  struct Block {
    Range samples;
    /// Among the tile's own.
    Range queries;
    Range keys;
    /// Of its scores.
    Grid grid;
    ScoreBlock scores;
  };

  int64_t padded_keys() const { return round_up(tile_.keys, kRowMultiple); }
  int64_t key_elements(int64_t samples) const { return samples * tile_.keys * tile_.key_stride(false); }
  ElementPointer typed(Region region, const KernelArgs& args) const { return {args.workspace + region.offset, type_}; }

  Buffers lay_out(int64_t samples) const {
    Buffers all;
    const int64_t rows = samples * tile_.heads() * queries_;
    const int64_t scores = rows * std::min(padded_keys(), queries_ + tile_.behind() + tile_.ahead() + 2 * kRowMultiple);
    const bool narrows = type_ != ElementType::Float32;
    all.extras = ScoreExtras(tile_, all.layout, loops_);
    all.labels = all.layout.add(tile_.samples.size() * padded_keys());
    for (Region* region : {&all.k, &all.v}) *region = all.layout.add(key_elements(samples), type_);
    for (Region* region : {&all.q, &all.result}) *region = all.layout.add(rows * tile_.width, type_);
    all.scores = all.layout.add(scores);
    all.weights = narrows ? all.layout.add(scores, type_) : all.scores;
    if (!tile_.is_gradient) return all;
    all.dy = all.layout.add(rows * tile_.width, type_);
    all.dots = all.layout.add(rows);
    all.weight_gradients = all.layout.add(scores);
    all.score_gradients = narrows ? all.layout.add(scores, type_) : all.weight_gradients;
    for (Region* region : {&all.dk, &all.dv}) *region = all.layout.add(key_elements(samples));
    return all;
  }

  Block block_of(Range samples, Range positions) const {
    Range keys = tile_.keys_near(positions);
    keys = {keys.begin / kRowMultiple * kRowMultiple, std::min(round_up(keys.end, kRowMultiple), tile_.keys)};
    return {samples,
            {positions.begin - tile_.queries.begin, positions.end - tile_.queries.begin},
            keys,
            checked_grid(samples.size() * tile_.heads() * positions.size(), round_up(keys.size(), kRowMultiple)),
            tile_.scores(tile_.rows(samples.begin, {0, tile_.heads()}, positions, keys.begin), padded_keys())};
  }

  /// Between a part of an operand and its place in the workspace.
  void copy(Way way, const AttentionTile::Tokens& tokens, Range samples, Range positions, int64_t heads,
            ElementPointer buffer, const KernelArgs& args) const {
    const int64_t width = tile_.width;
    const DimArray outside = {tokens.stride, width, tokens.positions * tokens.stride};
    const DimArray inside = {width, positions.size() * width, heads * positions.size() * width};
    const ElementPointer part = tokens.at(samples.begin, positions.begin);
    BoxOp op = way == Way::In ? BoxOp::run(buffer, width, part) : BoxOp::run(part, width, buffer);
    op.depth = 3;
    op.rows = {positions.size(), heads, samples.size()};
    op.target_steps = way == Way::In ? inside : outside;
    op.first_steps = way == Way::In ? outside : inside;
    args.stream->apply(op);
  }

  void copy_queries(Way way, const AttentionTile::Tokens& tokens, const Block& block, Region buffer,
                    const KernelArgs& args) const {
    copy(way, tokens, block.samples, block.queries, tile_.heads(), typed(buffer, args), args);
  }

  /// A matrix for each group of each sample.
  struct Matrices {
    ElementPointer first;
    int64_t rows;
    int64_t columns;
    int64_t stride;
    int64_t step;
    bool transposed = false;

    Matrices transpose() const { return {first, columns, rows, stride, step, true}; }
  };

  Matrices queries_in(Region region, const Block& block, const KernelArgs& args) const {
    const int64_t rows = tile_.repeats * block.queries.size();
    return {typed(region, args), rows, tile_.width, tile_.width, rows * tile_.width};
  }
  Matrices keys_in(ElementPointer buffer, const Block& block) const {
    return {buffer + block.keys.begin * tile_.width, block.keys.size(), tile_.width, tile_.width,
            tile_.keys * tile_.width};
  }
  Matrices scores_in(ElementPointer buffer, const Block& block) const {
    const int64_t rows = tile_.repeats * block.queries.size();
    return {buffer, rows, block.keys.size(), block.grid.columns, rows * block.grid.columns};
  }

  void multiply(const Block& block, const Matrices& a, const Matrices& b, const Matrices& c,
                bool accumulate = false) const {
    run_gemm_on_gpu({c.rows,
                     c.columns,
                     a.columns,
                     a.transposed,
                     b.transposed,
                     a.stride,
                     b.stride,
                     c.stride,
                     accumulate,
                     type_,
                     block.samples.size() * tile_.groups.size(),
                     {a.step, b.step, c.step}},
                    a.first.as<float>(), b.first.as<float>(), c.first, *loops_.gpu());
  }

  /// Copies rows like q's to `buffer`, and multiplies them by the transpose of `keys`.
  void to_scores(const Block& block, const AttentionTile::Tokens& queries, Region buffer, Region keys, Region scores,
                 const KernelArgs& args) const {
    copy_queries(Way::In, queries, block, buffer, args);
    multiply(block, queries_in(buffer, block, args), keys_in(typed(keys, args), block).transpose(),
             scores_in(scores.in(args), block));
  }

  void to_queries(const Block& block, Region scores, Region keys, const AttentionTile::Tokens& queries,
                  const KernelArgs& args) const {
    multiply(block, scores_in(typed(scores, args), block), keys_in(typed(keys, args), block),
             queries_in(buffers_.result, block, args));
    copy_queries(Way::Out, queries, block, buffers_.result, args);
  }

  void add_to_keys(const Block& block, Region scores, Region queries, Region sums, const KernelArgs& args) const {
    multiply(block, scores_in(typed(scores, args), block).transpose(), queries_in(queries, block, args),
             keys_in(sums.in(args), block), true);
  }

  template <bool IsGradient>
  void weigh(const Block& block, const AttentionTile::Named& t, const KernelArgs& args) const {
    const Buffers& b = buffers_;
    const Operands operands{
        {b.scores.in(args), b.labels.in(args), t.segments, t.lse, b.weight_gradients.in(args), b.dots.in(args)},
        {b.weights.in(args), b.score_gradients.in(args)}};
    const auto run = [&](const auto& body) {
      launch_elementwise(body, Launch{block.grid, type_, operands, args.stream, args.on_device});
    };
    tile_.settings.dropout > 0 ? run(ScoreWeights<true, IsGradient>{block.scores, tile_.draws()})
                               : run(ScoreWeights<false, IsGradient>{block.scores, {}});
  }

  void forward(const Block& block, const AttentionTile::Named& t, const KernelArgs& args) const {
    const Buffers& b = buffers_;
    to_scores(block, t.q, b.q, b.k, b.scores, args);
    b.extras.apply(block.scores, block.grid, {{b.scores.in(args), b.labels.in(args), t.segments}}, t, args);
    loops_.run_row_reduction(ScoreSums{block.scores}, block.grid, ElementType::Float32,
                             {{b.scores.in(args), b.labels.in(args), t.segments}, {t.lse}}, args);
    weigh<false>(block, t, args);
    to_queries(block, b.weights, b.v, t.o, args);
  }

  void backward(const Block& block, const AttentionTile::Named& t, const KernelArgs& args) const {
    const Buffers& b = buffers_;
    to_scores(block, t.q, b.q, b.k, b.scores, args);
    b.extras.apply(block.scores, block.grid, {{b.scores.in(args), b.labels.in(args), t.segments}}, t, args);
    to_scores(block, t.dy, b.dy, b.v, b.weight_gradients, args);
    loops_.run_row_reduction(OutputDots{{}, block.scores.rows, tile_.width}, {block.grid.rows, tile_.width}, type_,
                             {{t.o.first.as<float>(), t.dy.first.as<float>()}, {b.dots.in(args)}}, args);
    weigh<true>(block, t, args);
    b.extras.pass_gradient(block.scores, block.grid, typed(b.score_gradients, args), t, args);
    to_queries(block, b.score_gradients, b.k, t.dq, args);
    add_to_keys(block, b.score_gradients, b.q, b.dk, args);
    add_to_keys(block, b.weights, b.dy, b.dv, args);
  }

  AttentionTile tile_;
  ElementType type_;
  Loops loops_;
  /// The most queries and samples in a block.
  int64_t queries_;
  int64_t samples_ = 1;
  Buffers buffers_;
};

}  // namespace

std::unique_ptr<Kernel> attention_by_products(const AttentionTile& tile, ElementType type, CudaContext& context) {
  return std::make_unique<BatchedAttention>(tile, type, context);
}

}  // namespace soybean
