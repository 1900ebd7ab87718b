#pragma once

#include <array>

#include "engine/graph/tensor.h"

namespace soybean {

/// y[n, (c, h, w)] = x[n, c, h, w], in PyTorch's order, and likewise for any other rank. A matrix is returned as it is.
Tensor flatten(Tensor x);

/// The reverse, to images of shape (c, h, w).
Tensor unflatten(Tensor x, const std::array<int64_t, 3>& image);

}  // namespace soybean
