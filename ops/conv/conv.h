#pragma once

#include <array>
#include "engine/graph/tensor.h"
#include "ops/kernels/sliding.h"

namespace soybean {

/// y[n, k, p, q] = sum over c, r, s of x[n, c, h, w] * f[k, c, r, s], where (h, w) is position (r, s) in the window of
/// (p, q). The windows' sizes are those of f.
///
/// With `groups`, f has only the channels of each output's own group, and channels split by whole groups alone.
Tensor conv(Tensor x, Tensor f, const Windows& windows, int64_t groups = 1);

namespace ops {

/// The gradient of such a convolution as an op of its own, with f[k, c, r, s] for x[n, k, p, q], as in PyTorch. It
/// gives `extra` more rows and columns than the least that fit.
Tensor conv_transpose(Tensor x, Tensor f, const Windows& windows, int64_t groups = 1,
                      const std::array<int64_t, 2>& extra = {});

}  // namespace ops
}  // namespace soybean
