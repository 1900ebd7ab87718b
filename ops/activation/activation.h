#pragma once

#include "engine/graph/tensor.h"

namespace soybean {

inline constexpr double kLeakyReluSlope = 0.01;

/// y = 1 / (1 + exp(-x))
Tensor sigmoid(Tensor x);

/// y = tanh(x)
Tensor tanh(Tensor x);

/// y = max(x, negative_slope * x), with a slope from 0 to 1.
Tensor leaky_relu(Tensor x, double negative_slope = kLeakyReluSlope);

/// y = min(max(x, least), most). As in PyTorch's ReLU6, no gradient passes where y is at a bound.
Tensor clip(Tensor x, double least, double most);

}  // namespace soybean
