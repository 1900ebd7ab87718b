#pragma once

#include <array>

#include "engine/graph/tensor.h"

namespace soybean {

/// Images with their three dimensions in another order: dimension 1 + i of y is dimension 1 + order[i] of x.
Tensor transpose(Tensor x, const std::array<int, 3>& order);

}  // namespace soybean
