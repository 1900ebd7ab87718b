#include "ops/loss/cross_entropy.h"

#include "engine/core/error.h"
#include "engine/core/text.h"
#include "engine/graph/graph.h"
#include "ops/cast/cast.h"
#include "ops/kernels/arrays.h"
#include "ops/kernels/column_sums.h"
#include "ops/kernels/elementwise.h"
#include "ops/loss/cross_entropy_body.h"

namespace soybean {
namespace {

class LogSumExp final : public Op {
 public:
  std::string name() const override { return "log-sum-exp"; }
  Signature signature() const override {
    return Signature("x[n,classes] -> lse[n]").reduction("lse", Reduction::LogSumExp).flops(10);
  }

  std::unique_ptr<Kernel> cpu_kernel(const Tile& tile) const override {
    return make_kernel([logits = Logits(tile)](const KernelArgs& args) {
      parallel_for(logits.rows, logits.classes, [&](Range part) {
        for (int64_t n = part.begin; n < part.end; ++n) {
          const auto row = array(args.inputs[0] + n * logits.classes, logits.classes);
          const float most = row.maxCoeff();
          args.outputs[0][n] = most + std::log((row - most).exp().sum());
        }
      });
    });
  }

  std::unique_ptr<Kernel> cuda_kernel(const Tile& tile, CudaContext& /*context*/) const override {
    // Two levels of about the square root each give many threads short loops.
    const Logits logits(tile);
    const auto parts = static_cast<int64_t>(std::sqrt(logits.classes));
    const auto body = [=](const KernelArgs& args) {
      auto* level = reinterpret_cast<float*>(args.workspace);
      launch(LogSumExpBody{logits.classes, parts}, {args.inputs, {level}}, logits.rows * parts, *args.stream);
      launch(LogSumExpBody{parts, 1}, {{level}, args.outputs}, logits.rows, *args.stream);
    };
    return make_kernel(body, logits.rows * parts * kElementBytes);
  }
};

template <typename Body>
class LogitsOp final : public ElementwiseOp<LogitsOp<Body>> {
 public:
  LogitsOp(std::string name, Signature signature)
      : name_(std::move(name)), signature_(signature.type("label", ElementType::Int32)) {}

  std::string name() const override { return name_; }
  Signature signature() const override { return signature_; }
  static Body body(const Tile& tile) { return {Logits(tile)}; }

 private:
  std::string name_;
  Signature signature_;
};

class CrossEntropy final : public Op {
 public:
  std::string name() const override { return "cross-entropy"; }
  Signature signature() const override {
    return Signature("x[n,classes], lse[n], label[n] -> loss[]").type("label", ElementType::Int32).flops(0);
  }

  std::unique_ptr<Kernel> cpu_kernel(const Tile& tile) const override {
    const SampleLossBody share{Logits(tile)};
    const auto body = [share](const KernelArgs& args) {
      const Operands shares{args.inputs, {reinterpret_cast<float*>(args.workspace)}};
      for (int64_t n = 0; n < share.rows; ++n) share(n, shares);
      args.outputs[0][0] = static_cast<float>(array(shares.outputs[0], share.rows).cast<double>().sum());
    };
    return make_kernel(body, share.rows * kElementBytes);
  }

  std::unique_ptr<Kernel> cuda_kernel(const Tile& tile, CudaContext& /*context*/) const override {
    const SampleLossBody share{Logits(tile)};
    const ColumnSums sums(share.rows, 1);
    const auto body = [share, sums](const KernelArgs& args) {
      auto* shares = reinterpret_cast<float*>(args.workspace);
      launch(share, {args.inputs, {shares}}, share.rows, *args.stream);
      sums.run(shares, args.outputs[0], shares + share.rows, *args.stream);
    };
    return make_kernel(body, share.rows * kElementBytes + sums.workspace_bytes());
  }

  // dx is the whole gradient, including the part that flows through lse.
  Tensors gradient(const GradientArgs& args) const override {
    const auto [x, lse, labels] = args.inputs<3>();
    const Signature signature =
        Signature("x[n,classes], lse[n], label[n], dy[] -> dx[n,classes]").in_place("dx", "x").flops(10);
    return {apply_op<LogitsOp<CrossEntropyGradientBody>>({x, lse, labels, args.dy()}, "cross-entropy dx", signature),
            {},
            {}};
  }
};

}  // namespace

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

Tensor label_rank(Tensor loss) {
  Graph& graph = loss.graph();
  const Node& node = graph.producer(loss.id());
  const Tensor x(graph, node.inputs.at(0));
  const Tensor labels(graph, node.inputs.at(2));
  const Graph::Joining joining(graph, node.group);
  const Tensor score =
      apply_op<LogitsOp<LabelScoreBody>>({x, labels}, "label score", Signature("x[n,classes], label[n] -> score[n]"));
  return apply_op<LogitsOp<LabelRankBody>>({x, score, labels}, "label rank",
                                           Signature("x[n,classes], score[n], label[n] -> rank[n]"));
}

}  // namespace soybean
