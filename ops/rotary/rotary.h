#pragma once

#include <vector>

#include "engine/graph/tensor.h"

namespace soybean::ops {

/// Rotary positions for x[n, t, (h, d)], whose heads have two elements for each of the `frequencies`. Each head's
/// elements j and j + d / 2 are turned by t * frequencies[j] radians, where t is the position in the whole sequence.
/// The angles have double precision, whatever x has.
Tensor rotary(Tensor x, const std::vector<double>& frequencies);

}  // namespace soybean::ops
