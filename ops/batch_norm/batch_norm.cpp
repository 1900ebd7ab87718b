#include "ops/batch_norm/batch_norm.h"

#include "ops/batch_norm/batch_norm_body.h"
#include "ops/bias/bias.h"
#include "ops/kernels/epilogue.h"
#include "ops/kernels/per_channel.h"

namespace soybean {
namespace {

double values_per_channel(Tensor x) {
  return static_cast<double>(volume(x.shape())) / static_cast<double>(require_channels("batch_norm", x));
}

class BatchNorm final : public PerChannelOp<BatchNorm> {
 public:
  BatchNorm(float eps, bool frozen, bool relu = false) : eps_(eps), frozen_(frozen), relu_(relu) {}

  std::string name() const override { return relu_ ? "batch_norm + relu" : "batch_norm"; }
  Signature signature() const override {
    return Signature("x[...], mean[c], var[c], weight[c], bias[c] -> y[...]")
        .in_place("y", "x")
        .order(StorageOrder::ChannelsLast)
        .flops(8);
  }
  BatchNormTerm term(const Tile& /*tile*/) const { return {eps_, relu_ ? 0 : -INFINITY}; }

  std::shared_ptr<const Op> fused_with(const std::shared_ptr<const Op>& next, size_t /*input*/) const override {
    return is_only_relu(*next) ? std::make_shared<BatchNorm>(eps_, frozen_, true) : nullptr;
  }

  // dx is the whole gradient, including the parts that flow through the mean and the variance.
  Tensors gradient(const GradientArgs& args) const override {
    const auto [x, mean, var, weight] = args.inputs<4>();
    const Tensor dy = args.dy();
    const bool needs_sums = args.wants(0) && !frozen_;
    Tensors gradients(5);
    if (needs_sums || args.wants(4)) gradients[4] = channel_sums(dy);
    if (needs_sums || args.wants(3)) {
      gradients[3] =
          sum_term({dy, x, mean, var}, "batch_norm dw", Signature("dy[...], x[...], mean[c], var[c] -> dw[c]").flops(8),
                   BatchNormWeightTerm{eps_});
    }
    if (needs_sums) {
      gradients[0] = map_term({dy, x, mean, var, weight, gradients[3], gradients[4]}, "batch_norm dx",
                              Signature("dy[...], x[...], mean[c], var[c], weight[c], dw[c], db[c] -> dx[...]")
                                  .in_place("dx", "dy")
                                  .flops(12),
                              BatchNormGradientTerm{eps_, static_cast<float>(1 / values_per_channel(x))});
    } else if (args.wants(0)) {
      gradients[0] = map_term({dy, var, weight}, "batch_norm dx",
                              Signature("dy[...], var[c], weight[c] -> dx[...]").in_place("dx", "dy").flops(6),
                              FrozenBatchNormGradientTerm{eps_});
    }
    return gradients;
  }

 private:
  float eps_;
  bool frozen_;
  bool relu_;
};

void move_running_value(Tensor running, Tensor latest, double momentum, double factor) {
  const RunningValueBody body{static_cast<float>(1 - momentum), static_cast<float>(momentum * factor)};
  const Signature signature = Signature("running[...], latest[...] -> running[...]").overwrites("running").flops(3);
  running.graph().apply_to(running, std::make_shared<BodyOp<RunningValueBody>>("running average", signature, body),
                           {running, latest});
}

}  // namespace

Tensor batch_norm(Tensor x, const BatchNormTensors& tensors, double eps, double momentum) {
  Graph& graph = x.graph();
  const double count = values_per_channel(x);
  const Graph::Joining joining(graph, graph.add_group("batch_norm"));
  const Tensor mean = sum_term({x}, "batch_norm mean", Signature("x[...] -> mean[c]"), PlainTerm(), 1 / count);
  const Tensor var = sum_term({x, mean}, "batch_norm var", Signature("x[...], mean[c] -> var[c]").flops(3),
                              SquaredDeviationTerm(), 1 / count);
  const Tensor y = apply_op<BatchNorm>({x, mean, var, tensors.weight, tensors.bias}, static_cast<float>(eps), false);
  if (tensors.running_mean) {
    move_running_value(tensors.running_mean, mean, momentum, 1);
    // One value, as a short last batch of vectors may have, says nothing of the variance.
    move_running_value(tensors.running_var, var, count > 1 ? momentum : 0, count / std::max(count - 1, 1.0));
  }
  return y;
}

Tensor frozen_batch_norm(Tensor x, const BatchNormTensors& tensors, double eps) {
  require_channels("batch_norm", x);
  return apply_op<BatchNorm>({x, tensors.running_mean, tensors.running_var, tensors.weight, tensors.bias},
                             static_cast<float>(eps), true);
}

}  // namespace soybean
