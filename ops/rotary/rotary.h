#pragma once

#include <vector>

#include "engine/graph/tensor.h"

namespace soybean::ops {

/// Rotary positions for x[n, t, (h, d)], whose heads have two elements for each of the `frequencies`. Each head's
/// elements j and j + d / 2 are turned by t * frequencies[j] radians, where t is the position in the whole sequence.
/// The angles have double precision, whatever x has.
Tensor rotary(Tensor x, const std::vector<double>& frequencies);

/// The same with tables [n, t, d] of each token's own: y = x * cosines + (-x[d / 2:], x[:d / 2]) * sines. They get no
/// gradient.
Tensor rotary_by_tables(Tensor x, Tensor cosines, Tensor sines);

}  // namespace soybean::ops
