#pragma once

#include "engine/graph/tensor.h"

namespace soybean {

// Each is the mean over all elements, as PyTorch's function of that name gives it. The targets have x's shape, and get
// no gradient.

/// (x - target)²
Tensor mse_loss(Tensor x, Tensor targets);
/// |x - target|
Tensor l1_loss(Tensor x, Tensor targets);
/// log(1 + exp(x)) - target * x
Tensor binary_cross_entropy_with_logits(Tensor x, Tensor targets);

}  // namespace soybean
