#pragma once

#include <array>
#include <cstdint>

#include "engine/graph/tensor.h"

namespace soybean {

/// The tensors one after another along `dim`, which is not the batch's. Their other extents are the same.
Tensor concat(const Tensors& parts, int dim = 1);

/// Images with a border of `value`: `sides` is the top, left, bottom and right, none of them negative.
Tensor pad(Tensor x, const std::array<int64_t, 4>& sides, double value = 0);

namespace ops {

/// `pad` for any rank, with so many elements before and after x along each dimension.
Tensor pad_dims(Tensor x, const Shape& before, const Shape& after, double value);

}  // namespace ops

}  // namespace soybean
