#include "ops/batch_norm/batch_norm.h"

#include "ops/batch_norm/batch_norm_body.h"
#include "ops/kernels/form.h"
#include "ops/kernels/parameter_op.h"
#include "ops/kernels/reduction.h"
#include "ops/kernels/unary.h"

namespace soybean {
namespace {

double values_per_channel(Tensor x) {
  return static_cast<double>(volume(x.shape())) / static_cast<double>(require_channels("batch_norm", x));
}

/// A signature in which only the operands that are like x may be bfloat16.
Signature norm_signature(std::string_view text) {
  Signature signature(text);
  for (const auto* side : {&signature.inputs(), &signature.outputs()}) {
    for (const Signature::Operand& operand : *side) {
      if (!operand.open)
        signature.type(operand.name, operand.name == "moments" ? ElementType::Float64 : ElementType::Float32);
    }
  }
  return signature.order(StorageOrder::ChannelsLast).any_float();
}

Signature forward_signature(Statistics statistics, std::string_view more_inputs = "") {
  const std::string text =
      statistics.from_moments
          ? fmt::format("x[...], weight[c], bias[c], moments[c,m]{} -> y[...], mean[c], var[c]", more_inputs)
          : fmt::format("x[...], weight[c], bias[c], mean[c], var[c]{} -> y[...]", more_inputs);
  return norm_signature(text).flops(statistics.from_moments ? 2 : 4);
}

BatchNormBody forward_body(Statistics statistics, const Tile& tile) {
  bool is_first = true;
  for (int dim = 0; dim < tile.inputs[0].rank(); ++dim)
    is_first = is_first && (dim == 1 || tile.inputs[0][dim].begin == 0);
  return {statistics, is_first};
}

/// A batch norm that is fused with the gate after it, or with that gate's gradient.
template <bool kIsGradient>
class GatedNorm final : public ElementwiseOp<GatedNorm<kIsGradient>> {
 public:
  GatedNorm(Statistics statistics, SelfGate gate, const Op& next)
      : statistics_(statistics), gate_(gate), name_("batch_norm + " + next.name()) {}

  std::string name() const override { return name_; }
  Signature signature() const override {
    return forward_signature(statistics_, kIsGradient ? ", dy[...]" : "").in_place("y", kIsGradient ? "dy" : "x");
  }
  GatedNormBody<kIsGradient> body(const Tile& tile) const { return {forward_body(statistics_, tile), gate_}; }

 private:
  Statistics statistics_;
  SelfGate gate_;
  std::string name_;
};

class BatchNorm final : public ElementwiseOp<BatchNorm>, public FormedOp {
 public:
  BatchNorm(double eps, bool frozen) : statistics_{static_cast<float>(eps), !frozen} {}

  std::string name() const override { return "batch_norm"; }

  Form form() const override { return {.settings = {statistics_.eps}}; }
  Signature signature() const override { return forward_signature(statistics_).in_place("y", "x"); }
  BatchNormBody body(const Tile& tile) const { return forward_body(statistics_, tile); }

  std::shared_ptr<const Op> fused_with(const std::shared_ptr<const Op>& next, size_t input) const override {
    if (const auto* gate = dynamic_cast<const UnaryOp<SelfGate>*>(next.get()))
      return std::make_shared<GatedNorm<false>>(statistics_, gate->body({}).function, *next);
    const auto* slope = dynamic_cast<const BodyOp<UnaryGradientBody<SelfGate>>*>(next.get());
    if (slope != nullptr && input == 1)
      return std::make_shared<GatedNorm<true>>(statistics_, slope->body({}).function, *next);
    return ChainHost::fused_with(next, input);
  }

  // dx is the whole gradient, including the parts that flow through the mean and the variance.
  Tensors gradient(const GradientArgs& args) const override {
    return statistics_.from_moments ? batch_gradient(args) : frozen_gradient(args);
  }

 private:
  Tensors sums(const Tensors& inputs, std::string_view text) const {
    return sum_channels(inputs, "batch_norm dw", norm_signature(text).flops(2),
                        [body = BatchNormSums{statistics_}](const Tile&) { return body; });
  }

  Tensors batch_gradient(const GradientArgs& args) const {
    const auto [x, weight, bias, moments] = args.inputs<4>();
    const Tensors found = sums({args.dy(), x, moments}, "dy[...], x[...], moments[c,m] -> dw[c], db[c], sums[c,m]");
    if (!args.wants(0)) return {{}, found[0], found[1], {}};
    const Signature signature =
        norm_signature("dy[...], x[...], weight[c], sums[c,m], moments[c,m] -> dx[...]").in_place("dx", "dy").flops(3);
    const BatchNormGradientBody body{statistics_, static_cast<float>(1 / values_per_channel(x))};
    return {apply_op<BodyOp<BatchNormGradientBody>>({args.dy(), x, weight, found[2], moments}, "batch_norm dx",
                                                    signature, body),
            found[0],
            found[1],
            {}};
  }

  Tensors frozen_gradient(const GradientArgs& args) const {
    const auto [x, weight, bias, mean, var] = args.inputs<5>();
    Tensors gradients(5);
    if (args.wants(1) || args.wants(2))
      std::ranges::copy(sums({args.dy(), x, mean, var}, "dy[...], x[...], mean[c], var[c] -> dw[c], db[c]"),
                        gradients.begin() + 1);
    if (!args.wants(0)) return gradients;
    gradients[0] = apply_op<BodyOp<FrozenBatchNormGradientBody>>(
        {args.dy(), weight, var}, "batch_norm dx",
        norm_signature("dy[...], weight[c], var[c] -> dx[...]").in_place("dx", "dy"),
        FrozenBatchNormGradientBody{statistics_.eps});
    return gradients;
  }

  Statistics statistics_;
};

void move_running_value(Tensor running, Tensor latest, double momentum, double factor) {
  const RunningValueBody body{static_cast<float>(1 - momentum), static_cast<float>(momentum * factor)};
  const Signature signature = Signature("running[...], latest[...] -> running[...]").overwrites("running").flops(3);
  running.graph().apply_to(running, std::make_shared<ParameterOp<RunningValueBody>>("running average", signature, body),
                           {running, latest});
}

}  // namespace

Tensor batch_norm(Tensor x, const BatchNormTensors& tensors, double eps, double momentum) {
  Graph& graph = x.graph();
  const double count = values_per_channel(x);
  const Graph::Joining joining(graph, graph.add_group("batch_norm"));
  const auto body = [count](const Tile& tile) {
    return MomentSums{static_cast<double>(grid_of(tile.inputs[0]).rows), 1 / count};
  };
  const Signature signature = norm_signature("x[...] -> moments[c,m]").extent("m", 2).whole("m").flops(2);
  const Tensor moments = sum_channels({x}, "batch_norm moments", signature, body).front();
  const Tensors outputs =
      graph.apply(std::make_shared<BatchNorm>(eps, false), {x, tensors.weight, tensors.bias, moments});
  if (tensors.running_mean) {
    move_running_value(tensors.running_mean, outputs[1], momentum, 1);
    // One value, as a short last batch of vectors may have, says nothing of the variance.
    move_running_value(tensors.running_var, outputs[2], count > 1 ? momentum : 0, count / std::max(count - 1, 1.0));
  }
  return outputs[0];
}

Tensor frozen_batch_norm(Tensor x, const BatchNormTensors& tensors, double eps) {
  require_channels("batch_norm", x);
  return apply_op<BatchNorm>({x, tensors.weight, tensors.bias, tensors.running_mean, tensors.running_var}, eps, true);
}

}  // namespace soybean
