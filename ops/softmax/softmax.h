#pragma once

#include "engine/graph/tensor.h"

namespace soybean::ops {

/// y = exp(x) / the sum of exp(x) along `dim`, and its logarithm. That dimension may be split too.
Tensor softmax(Tensor x, int dim = -1);
Tensor log_softmax(Tensor x, int dim = -1);

}  // namespace soybean::ops
