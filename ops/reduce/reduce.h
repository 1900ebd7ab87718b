#pragma once

#include <vector>
#include "engine/graph/tensor.h"

namespace soybean {

/// The mean of all the elements of x, as a scalar.
Tensor mean(Tensor x);

namespace ops {

// Over some dimensions, which are left with one element each. The result is float32.

Tensor sum(Tensor x, const std::vector<int>& dims);
Tensor mean(Tensor x, const std::vector<int>& dims);

/// Equal largest elements share the gradient.
Tensor largest(Tensor x, const std::vector<int>& dims);

/// The index of the first of the largest elements along the last dimension, or of the first NaN. It is float32, so that
/// dimension may have up to 2^24 elements. No gradient passes.
Tensor argmax(Tensor x);

}  // namespace ops
}  // namespace soybean
