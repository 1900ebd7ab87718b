#pragma once

#include "engine/graph/tensor.h"

namespace soybean {

/// The mean of all the elements of x, as a scalar.
Tensor mean(Tensor x);

}  // namespace soybean
