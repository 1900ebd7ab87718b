#pragma once

#include "engine/graph/tensor.h"

namespace soybean::ops {

/// y[..., m, k] = sum over c of a[..., m, c] * b[..., c, k], with the leading dimensions broadcast as in NumPy.
Tensor matmul(Tensor a, Tensor b);

}  // namespace soybean::ops
