#include "ops/loss/cross_entropy.h"

#include "engine/core/error.h"
#include "engine/core/text.h"
#include "engine/graph/graph.h"
#include "ops/cast/cast.h"
#include "ops/kernels/elementwise.h"
#include "ops/kernels/reduction.h"
#include "ops/loss/cross_entropy_body.h"
#include "ops/reduce/reduce.h"

namespace soybean {
namespace {

/// A signature in which only the logits and their gradient may be bfloat16.
Signature logits_signature(std::string_view text) {
  Signature signature(text);
  for (const auto* side : {&signature.inputs(), &signature.outputs()}) {
    for (const Signature::Operand& operand : *side) {
      if (operand.dims.size() < 2 || operand.name == "target")
        signature.type(operand.name, operand.name == "label" ? ElementType::Int32 : ElementType::Float32);
    }
  }
  return signature.any_float();
}

class LogSumExp final : public Op {
 public:
  std::string name() const override { return "log-sum-exp"; }
  Signature signature() const override {
    return logits_signature("x[n,classes] -> lse[n]").reduction("lse", Reduction::LogSumExp).flops(10);
  }

  std::unique_ptr<Kernel> cpu_kernel(const Tile& tile) const override {
    return cpu_row_reduction(LogSumExpBody(), grid_of(tile.inputs[0]), tile.type);
  }

  std::unique_ptr<Kernel> cuda_kernel(const Tile& tile, CudaContext& /*context*/) const override {
    return cuda_row_reduction(LogSumExpBody(), grid_of(tile.inputs[0]), tile.type);
  }
};

/// A row reduction with a body of Logits, over the grid that `grid` makes of theirs.
template <typename Body>
class LogitsReduction : public Op {
 public:
  LogitsReduction(std::string name, Signature signature, Grid (*grid)(Grid))
      : name_(std::move(name)), signature_(std::move(signature)), grid_(grid) {}

  std::string name() const override { return name_; }
  Signature signature() const override { return signature_; }

  std::unique_ptr<Kernel> cpu_kernel(const Tile& tile) const override {
    return cpu_row_reduction(Body{Logits(tile)}, grid_(grid_of(tile.inputs[0])), tile.type);
  }
  std::unique_ptr<Kernel> cuda_kernel(const Tile& tile, CudaContext& /*context*/) const override {
    return cuda_row_reduction(Body{Logits(tile)}, grid_(grid_of(tile.inputs[0])), tile.type);
  }

 private:
  std::string name_;
  Signature signature_;
  Grid (*grid_)(Grid);
};

class CrossEntropyGradient final : public ElementwiseOp<CrossEntropyGradient> {
 public:
  std::string name() const override { return "cross-entropy dx"; }
  Signature signature() const override {
    return logits_signature("x[n,classes], lse[n], label[n], dy[] -> dx[n,classes]").in_place("dx", "x").flops(10);
  }
  static CrossEntropyGradientBody body(const Tile& tile) { return {Logits(tile)}; }
};

class CrossEntropy final : public LogitsReduction<LossBody> {
 public:
  CrossEntropy()
      : LogitsReduction("cross-entropy", logits_signature("x[n,classes], lse[n], label[n] -> loss[]").flops(0),
                        [](Grid x) {
                          return Grid{1, x.rows};
                        }) {}

  // dx is the whole gradient, including the part that flows through lse.
  Tensors gradient(const GradientArgs& args) const override {
    const auto [x, lse, labels] = args.inputs<3>();
    return {apply_op<CrossEntropyGradient>({x, lse, labels, args.dy()}), {}, {}};
  }
};

class SoftLossGradient final : public ElementwiseOp<SoftLossGradient> {
 public:
  std::string name() const override { return "cross-entropy dx"; }
  Signature signature() const override {
    return logits_signature("x[n,classes], lse[n], target[n,classes], total[n], dy[n] -> dx[n,classes]")
        .in_place("dx", "x")
        .flops(10);
  }
  static SoftLossGradientBody body(const Tile& /*tile*/) { return {}; }
};

class SoftLoss final : public LogitsReduction<SoftLossBody> {
 public:
  SoftLoss()
      : LogitsReduction("cross-entropy",
                        logits_signature("x[n,classes], lse[n], target[n,classes] -> loss[n], total[n]").flops(3),
                        [](Grid x) { return x; }) {}

  Tensors gradient(const GradientArgs& args) const override {
    const auto [x, lse, targets] = args.inputs<3>();
    return {apply_op<SoftLossGradient>({x, lse, targets, args.output(1), args.dy()}), {}, {}};
  }
};

Tensor soft_losses(Tensor x, Tensor targets) {
  const Graph::Joining joining(x.graph(), x.graph().add_group("cross-entropy"));
  return apply_op<SoftLoss>({x, apply_op<LogSumExp>({x}), targets});
}

}  // namespace

Tensor soft_cross_entropy(Tensor x, Tensor targets) { return mean(soft_losses(x, targets)); }

Tensor softmax_cross_entropy(Tensor x, Tensor labels) {
  if (x.shape().size() == 2 && x.shape()[1] > kMaxClasses) {
    throw InputError("the model has {} classes; the limit is {}", format_count(x.shape()[1]),
                     format_count(kMaxClasses));
  }
  const Graph::Joining joining(x.graph(), x.graph().add_group("cross-entropy"));
  const Tensor loss = apply_op<CrossEntropy>({x, apply_op<LogSumExp>({x}), labels});
  x.graph().limit_input(before_casts(labels), x.shape()[1]);
  return loss;
}

}  // namespace soybean
