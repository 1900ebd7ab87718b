#pragma once

#include "engine/graph/tensor.h"

namespace soybean::ops {

// In these, a weight or a bias may be a default Tensor, for none. Statistics are summed in double precision.

/// y = (x - mean) / sqrt(variance + eps) * weight + bias, over the last dimension, which may be split too.
Tensor layer_norm(Tensor x, Tensor weight, Tensor bias, double eps);

/// y = x / sqrt(mean(x²) + eps) * weight, over the last dimension, which may be split too.
Tensor rms_norm(Tensor x, Tensor weight, double eps);

/// As a layer norm over each of `groups` runs of the channels of x[n, c, ...], with a weight and a bias for each
/// channel.
Tensor group_norm(Tensor x, int64_t groups, Tensor weight, Tensor bias, double eps);

}  // namespace soybean::ops
