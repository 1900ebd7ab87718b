#pragma once

#include "engine/graph/tensor.h"
#include "ops/kernels/sliding.h"

namespace soybean {

/// y[n, c, p, q] = the largest x[n, c, h, w] in the window of (p, q). The first of equals takes the gradient.
Tensor max_pool(Tensor x, const Windows& windows);

/// y[n, c, p, q] = the mean of x[n, c, h, w] over the window of (p, q). As in PyTorch, padding counts as zeros, and
/// what a `ceil` window has beyond the padding does not count. Without `count_padding`, neither does.
Tensor avg_pool(Tensor x, const Windows& windows, bool count_padding = true);

/// The means of `size` bins that cover each image evenly, and may overlap, as in PyTorch's AdaptiveAvgPool2d.
Tensor adaptive_avg_pool(Tensor x, const std::array<int64_t, 2>& size);

}  // namespace soybean
