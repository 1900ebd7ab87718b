#pragma once

#include "engine/graph/tensor.h"

namespace soybean {

/// x as another element type. A real number becomes a whole one by dropping its fraction, and one that is out of range
/// becomes the nearest that fits. A gradient passes only between floating-point types.
Tensor cast(Tensor x, ElementType type);

/// What x was cast from, through any number of casts; or x.
Tensor before_casts(Tensor x);

}  // namespace soybean
