#pragma once

#include "engine/graph/tensor.h"

namespace soybean {

/// y = 1 / (1 + exp(-x))
Tensor sigmoid(Tensor x);

/// y = tanh(x)
Tensor tanh(Tensor x);

/// y = min(max(x, least), most). As in PyTorch's ReLU6, no gradient passes where y is at a bound.
Tensor clip(Tensor x, double least, double most);

}  // namespace soybean
