#include "ops/activation/activation.h"

#include <algorithm>

#include "engine/core/error.h"
#include "ops/activation/activation_body.h"
#include "ops/kernels/clip.h"
#include "ops/kernels/unary.h"

namespace soybean {
Tensor sigmoid(Tensor x) { return apply_unary(x, "sigmoid", Sigmoid()); }

Tensor tanh(Tensor x) { return apply_unary(x, "tanh", Tanh()); }

Tensor leaky_relu(Tensor x, double negative_slope) {
  if (!(negative_slope >= 0 && negative_slope <= 1))
    throw InputError("leaky_relu: the negative slope must be from 0 to 1, not {}", negative_slope);
  return apply_unary(x, "leaky_relu", LeakyRelu{static_cast<float>(negative_slope)});
}

Tensor clip(Tensor x, double least, double most) {
  if (!(least <= most)) throw InputError("clip: the least value, {}, is above the most, {}", least, most);
  return apply_op<Clip>({x}, "clip", static_cast<float>(least), static_cast<float>(most));
}

}  // namespace soybean
