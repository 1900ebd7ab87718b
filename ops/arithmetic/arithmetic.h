#pragma once

#include <vector>

#include "engine/graph/tensor.h"

namespace soybean {

/// `ops::plus` for tensors of one shape.
Tensor add(Tensor a, Tensor b);

/// `ops::times` for tensors of one shape, and otherwise `ops::multiply_channels`, with the factor on either side.
Tensor multiply(Tensor a, Tensor b);

/// y[n, c, ...] = scale[c] * x[n, c, ...] + shift[c], with fixed numbers: one for all channels, or one for each of up
/// to kMostAffineChannels.
Tensor affine(Tensor x, const std::vector<double>& scale, const std::vector<double>& shift);

}  // namespace soybean
