#include "ops/activation/activation.h"

#include <algorithm>
#include <type_traits>

#include "engine/core/error.h"
#include "engine/graph/graph.h"
#include "ops/activation/activation_body.h"
#include "ops/kernels/elementwise.h"

namespace soybean {
namespace {

template <typename Function>
class Activation final : public ElementwiseOp<Activation<Function>> {
 public:
  Activation(std::string name, Function function) : name_(std::move(name)), function_(function) {}

  std::string name() const override { return name_; }
  Signature signature() const override {
    return Signature("x[...] -> y[...]").in_place("y", "x").flops(kHasCorners ? 2 : 20);
  }
  UnaryBody<Function> body(const Tile& /*tile*/) const { return {function_}; }

  Tensors gradient(const GradientArgs& args) const override {
    return {apply_op<BodyOp<UnaryGradientBody<Function>>>(
        {args.dy(), args.output()}, name_ + " dx",
        Signature("dy[...], y[...] -> dx[...]").in_place("dx", "dy").flops(3), UnaryGradientBody<Function>{function_})};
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
  static constexpr bool kHasCorners = std::is_same_v<Function, Clip> || std::is_same_v<Function, LeakyRelu>;

  std::string name_;
  Function function_;
};

}  // namespace

Tensor sigmoid(Tensor x) { return apply_op<Activation<Sigmoid>>({x}, "sigmoid", Sigmoid()); }

Tensor tanh(Tensor x) { return apply_op<Activation<Tanh>>({x}, "tanh", Tanh()); }

Tensor leaky_relu(Tensor x, double negative_slope) {
  if (!(negative_slope >= 0 && negative_slope <= 1))
    throw InputError("leaky_relu: the negative slope must be from 0 to 1, not {}", negative_slope);
  return apply_op<Activation<LeakyRelu>>({x}, "leaky_relu", LeakyRelu{static_cast<float>(negative_slope)});
}

Tensor clip(Tensor x, double least, double most) {
  if (!(least <= most)) throw InputError("clip: the least value, {}, is above the most, {}", least, most);
  return apply_op<Activation<Clip>>({x}, "clip", Clip{static_cast<float>(least), static_cast<float>(most)});
}

}  // namespace soybean
