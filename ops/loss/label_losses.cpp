#include "ops/loss/label_losses.h"

#include "engine/program/keep.h"
#include "ops/cast/cast.h"
#include "ops/kernels/indexed.h"
#include "ops/kernels/loops.h"
#include "ops/loss/head_kernels.h"
#include "ops/loss/label_losses_body.h"
#include "ops/view/view.h"

namespace soybean::ops {

namespace {

/// The operands that have one element for each label. Each device that has some of the classes gives a partial sum of
/// the label's score, and of the logarithm of the sum of all scores' exponentials.
struct PerLabel {
  Indexed label;
  Indexed lse = label.named("lse").typed(ElementType::Float64);
  Indexed score = label.named("score").typed(ElementType::Float32);

  explicit PerLabel(Tensor labels)
      : label{"label", plain_indices(labels.shape().size()), StorageOrder::RowMajor, ElementType::Int32} {}

  Signature forward(std::vector<Indexed> inputs, std::vector<Indexed> kept = {}) const {
    inputs.push_back(label);
    kept.insert(kept.begin(), {lse, score});
    return signature_of(inputs, kept).reduction("lse", Reduction::LogSumExp);
  }

  Signature backward(std::vector<Indexed> inputs, const std::vector<Indexed>& outputs,
                     const std::vector<Indexed>& kept = {}) const {
    inputs.insert(inputs.end(), {label, lse, score.named("dscore")});
    inputs.insert(inputs.end(), kept.begin(), kept.end());
    return signature_of(inputs, outputs);
  }

  Tensor losses(Tensor labels, const Tensors& scores, int64_t classes) const {
    const auto kernel = [](bool is_gradient) -> MakeKernel {
      return [=](const Tile& tile, Loops loops) {
        return loops.elementwise(CountedLoss{is_gradient}, flat_grid(tile.outputs[0]), ElementType::Float32);
      };
    };
    const auto gradient = [*this, kernel](const GradientArgs& args) -> Tensors {
      const Tensors dscore = apply_loops("losses dx", signature_of({label, score.named("dy")}, {score}),
                                         {args.inputs<1>()[0], args.dy()}, kernel(true));
      return {{}, {}, dscore.front()};
    };
    labels.graph().limit_input(before_casts(labels), classes, kIgnoredLabel);
    return apply_loops("losses", signature_of({label, lse, score}, {score.named("loss")}),
                       {labels, scores[0], scores[1]}, kernel(false), gradient)
        .front();
  }
};

/// A head, or its gradient.
class Head : public OpOfFunctions {
 public:
  using OpOfFunctions::OpOfFunctions;

  Work work(const Tile& tile, double flops, DeviceKind kind) const override {
    Work own = OpOfFunctions::work(tile, flops, kind);
    own.workspace = head_workspace_on_gpu(tile);
    return own;
  }
};

/// One whose scores the graph does not keep.
class ChunkedHead final : public Head, public KeepingOp {
 public:
  using Head::Head;

  bool is_gradient() const override { return name() != "head"; }
  Box keepable(const Tile& tile) const override { return Box(Shape{tile.inputs[2].volume(), tile.inputs[1].size(0)}); }
};

Tensors apply_head(bool keeps, const std::string& name, const Signature& signature, const Tensors& inputs,
                   const MakeKernel& kernel, const MakeGradient& gradient = {}) {
  Graph& graph = inputs.front().graph();
  if (keeps) return graph.apply(std::make_shared<Head>(name, signature, kernel, gradient, Form()), inputs);
  return graph.apply(std::make_shared<ChunkedHead>(name, signature, kernel, gradient, Form()), inputs);
}

}  // namespace

Tensor label_losses(Tensor x, Tensor labels, int dim) {
  const Tensor scores = move_dim(x, checked_dim("label_losses", x, dim), -1);
  const PerLabel each(labels);
  const Indexed all{"x", joined(each.label.dims, {"classes"})};
  const auto kernel = [](const Tile& tile, Loops loops) {
    const Range classes = tile.inputs[0][tile.inputs[0].rank() - 1];
    return loops.row_reduction(LabelScores{classes.begin, classes.size()}, grid_of(tile.inputs[0]), tile.type);
  };
  const auto gradient = [=](const GradientArgs& args) -> Tensors {
    const auto back = [](const Tile& tile, Loops loops) {
      return loops.elementwise(LabelScoresGradient{tile.inputs[0][tile.inputs[0].rank() - 1].begin},
                               grid_of(tile.inputs[0]), tile.type);
    };
    const auto [logits, answers] = args.inputs<2>();
    const Signature signature = each.backward({all}, {all.named("dx")}).in_place("dx", "x").flops(10);
    return {apply_loops("cross-entropy dx", signature, {logits, answers, args.output(0), args.dy(1)}, back).front(),
            {}};
  };
  return each.losses(labels,
                     apply_loops("cross-entropy", each.forward({all}).flops(10), {scores, labels}, kernel, gradient,
                                 {Form::Kind::LabelScores}),
                     scores.shape().back());
}

Tensor head_losses(Tensor x, Tensor w, Tensor labels) {
  const PerLabel each(labels);
  const Indexed tokens{"x", joined(each.label.dims, {"features"})};
  const Indexed table{"w", {"vocabulary", "features"}};
  // Scores that take no more room than the weight's gradient are kept, which saves a quarter of the head's work.
  // A GPU keeps larger ones too, if it has memory to spare.
  std::vector<Indexed> kept;
  if (volume(labels.shape()) <= w.shape().back()) kept.push_back({"scores", joined(each.label.dims, {"vocabulary"})});
  const auto gradient = [=](const GradientArgs& args) -> Tensors {
    const bool wants_dx = args.wants(0);
    const bool wants_dw = args.wants(1);
    std::vector<Indexed> wanted;
    if (wants_dx) wanted.push_back(tokens.named("dx"));
    if (wants_dw) wanted.push_back(table.named("dw"));
    const auto [in, weight, answers] = args.inputs<3>();
    Tensors inputs = {in, weight, answers, args.output(0), args.dy(1)};
    if (!kept.empty()) inputs.push_back(args.output(2));
    const auto products = static_cast<double>(wanted.size() + 1 - kept.size());
    const Tensors found = apply_head(
        !kept.empty(), "head gradients",
        each.backward({tokens, table}, wanted, kept).as_stored("w").product().flops(2 * products), inputs,
        [=](const Tile& tile, Loops loops) { return head_gradient_kernel(tile, loops, wants_dx, wants_dw); });
    return {wants_dx ? found.front() : Tensor(), wants_dw ? found.back() : Tensor(), {}};
  };
  const Tensors scores = apply_head(
      !kept.empty(), "head", each.forward({tokens, table}, kept).whole("features").as_stored("w").product().flops(2),
      {x, w, labels}, head_kernel, gradient);
  return each.losses(labels, scores, w.shape().front());
}

}  // namespace soybean::ops
