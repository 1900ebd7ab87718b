#pragma once

#include "engine/graph/tensor.h"

namespace soybean {

/// y = factor * x, for a tensor of any rank, a loss included.
Tensor scale(Tensor x, double factor);

}  // namespace soybean
