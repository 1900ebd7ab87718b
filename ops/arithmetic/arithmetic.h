#pragma once

#include <vector>

#include "engine/graph/tensor.h"

namespace soybean {

/// y = a + b, for tensors of one shape.
Tensor add(Tensor a, Tensor b);

/// y = a * b. They have one shape, or one of them has a value for each channel, [c], or for each channel of each
/// image, [n, c, 1, 1].
Tensor multiply(Tensor a, Tensor b);

/// y[n, c, ...] = scale[c] * x[n, c, ...] + shift[c], with fixed numbers: one for all channels, or one for each of up
/// to kMostAffineChannels.
Tensor affine(Tensor x, const std::vector<double>& scale, const std::vector<double>& shift);

}  // namespace soybean
