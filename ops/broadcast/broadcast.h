#pragma once

#include "engine/graph/tensor.h"

namespace soybean::ops {

// Element-wise ops whose inputs are broadcast as in NumPy: their last dimensions are lined up, and an extent of 1
// stands for any.

Tensor plus(Tensor a, Tensor b);
Tensor minus(Tensor a, Tensor b);
Tensor times(Tensor a, Tensor b);
Tensor divide(Tensor a, Tensor b);
Tensor power(Tensor a, Tensor b);

/// Where a and b are equal, each has half of the gradient.
Tensor minimum(Tensor a, Tensor b);
Tensor maximum(Tensor a, Tensor b);

/// 1 where it holds and otherwise 0, as float32.
Tensor equal(Tensor a, Tensor b);
Tensor less(Tensor a, Tensor b);
Tensor less_equal(Tensor a, Tensor b);

/// a where the condition is not 0, and otherwise b.
Tensor where(Tensor condition, Tensor a, Tensor b);

/// x repeated to fill `shape`.
Tensor expand(Tensor x, const Shape& shape);

/// A scalar constant in the graph of x.
Tensor number_like(Tensor x, double value);

/// The shape that two broadcast to. Throws InputError if there is none.
Shape broadcast_shape(const Shape& a, const Shape& b);

}  // namespace soybean::ops
