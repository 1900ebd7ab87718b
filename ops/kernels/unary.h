#pragma once

#include <cmath>
#include <string>
#include <utility>
#include <vector>

#include "engine/graph/graph.h"
#include "engine/program/repeat.h"
#include "ops/kernels/elementwise.h"
#include "ops/kernels/form.h"
#include "ops/kernels/unary_body.h"

namespace soybean {

/// y = function(x) for each element, with its gradient. unary_body.h says what a function is.
template <typename Function>
class UnaryOp final : public ElementwiseOp<UnaryOp<Function>>, public FormedOp, public RepeatableOp {
 public:
  UnaryOp(std::string name, Function function) : name_(std::move(name)), function_(function) {}

  std::string name() const override { return name_; }
  Signature signature() const override {
    return Signature("x[...] -> y[...]").in_place("y", "x").any_order().any_float().flops(kHasCorners ? 2 : 20);
  }
  UnaryBody<Function> body(const Tile& /*tile*/) const { return {function_}; }

  Form form() const override {
    return {.kind = kIsLinear ? Form::Kind::Scale : Form::Kind::Other,
            .value = [function = function_](double x, double) { return function.value(static_cast<float>(x)); }};
  }

  Tensors gradient(const GradientArgs& args) const override {
    if constexpr (kIsLinear) {
      return {apply_op<UnaryOp>({args.dy()}, name_ + " dx", function_)};
    } else {
      return {apply_op<BodyOp<UnaryGradientBody<Function>>>(
          {args.dy(), (requires { Function::kSlopeOfInput; }) ? input_again(args.inputs<1>()[0]) : args.output()},
          name_ + " dx", Signature("dy[...], y[...] -> dx[...]").in_place("dx", "dy").any_order().any_float().flops(3),
          UnaryGradientBody<Function>{function_})};
    }
  }

  /// `verify` changes a choice only where it was first made.
  std::optional<Compute> repeated(const Compute& own) const override {
    return kHasCorners ? std::nullopt : std::optional(own);
  }

  bool chooses() const override { return kHasCorners; }
  void adopt_choices(const Tile& tile, const KernelArgs& own, const std::vector<std::vector<float>>& other,
                     float margin) const override {
    if constexpr (kHasCorners) {
      for (int64_t i = 0, count = tile.outputs[0].volume(); i < count; ++i) {
        const float x = own.inputs[0][i];
        const bool close = function_.to_corner(x) < margin;
        if (close && std::abs(other[0][i] - x) < 2 * margin) own.outputs[0][i] = other[0][i];
      }
    }
  }

 private:
  static constexpr bool kIsLinear = requires { Function::kIsLinear; };
  static constexpr bool kHasCorners = requires(Function function) { function.to_corner(0.0F); };

  /// If the op that computes x can do this one in the same pass, x is never stored: the gradient computes it again.
  Tensor input_again(Tensor x) const {
    Graph& graph = x.graph();
    if (graph.tensor(x.id()).output != 0) return x;
    const Node node = graph.producer(x.id());
    if (!node.op->fused_with(this->shared_from_this(), 0)) return x;
    Tensors inputs;
    for (const int input : node.inputs) inputs.emplace_back(graph, input);
    const Graph::Joining joining(graph, node.group);
    return graph.apply(node.op, inputs).front();
  }

  std::string name_;
  Function function_;
};

template <typename Function>
Tensor apply_unary(Tensor x, const std::string& name, Function function) {
  return apply_op<UnaryOp<Function>>({x}, name, function);
}

}  // namespace soybean
