#pragma once

#include "engine/graph/tensor.h"

namespace soybean {

/// a * b as one op on one tensor, if the other is its sigmoid; otherwise a default tensor. That is how SiLU is
/// exported.
Tensor self_gated(Tensor a, Tensor b);

}  // namespace soybean
