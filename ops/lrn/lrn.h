#pragma once

#include "engine/graph/tensor.h"

namespace soybean {

struct LrnSettings {
  /// The channels in a window, which must be an odd number.
  int64_t size = 5;
  double alpha = 1e-4;
  double beta = 0.75;
  double k = 1;
};

/// y[n, c, h, w] = x[n, c, h, w] / (k + alpha / size * sum of x[n, d, h, w]² over the `size` channels d around c)^beta,
/// as in PyTorch. Splitting the channels needs a halo.
Tensor local_response_norm(Tensor x, const LrnSettings& settings);

}  // namespace soybean
