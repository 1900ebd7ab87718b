#pragma once

#include <vector>

#include "ops/kernels/form.h"
#include "ops/view/view.h"

namespace soybean {

// Views that take the place of one of their own kind before them, or cancel it.

inline Tensor folded_reshape(Tensor x, const Shape& shape) {
  while (x.shape() != shape && form_of(x).kind == Form::Kind::Reshape) x = input_of(x);
  return ops::reshape(x, shape);
}

inline Tensor folded_permute(Tensor x, std::vector<int> order) {
  for (Form earlier = form_of(x); earlier.kind == Form::Kind::Permute; earlier = form_of(x)) {
    for (int& dim : order) dim = earlier.dims[dim];
    x = input_of(x);
  }
  return ops::permute(x, order);
}

}  // namespace soybean
