#pragma once

#include "models/onnx/onnx_file.h"

namespace soybean {

// What operators make of shapes, for constants and activations alike. Each throws InputError.

/// An axis that may count from the end, as one from 0.
int64_t plain_axis(int64_t axis, int64_t rank);
/// What Reshape, Squeeze or Unsqueeze makes of `shape`. With no `axes`, Squeeze drops every extent of 1.
Shape reshaped(const Shape& shape, Shape target, bool allow_zero);
Shape squeezed(const Shape& shape, const Shape& axes);
Shape unsqueezed(Shape shape, Shape axes);
/// The part of `shape` that a Shape node asks for.
OnnxTensor shape_as_tensor(const OnnxNode& node, const Shape& shape);

struct SliceRange {
  int64_t first = 0;
  int64_t count = 0;
  int64_t step = 1;
};

/// What Slice takes of each dimension of `shape`. The axes and the steps may be empty.
std::vector<SliceRange> slice_range(const Shape& shape, const Shape& starts, const Shape& ends, Shape axes,
                                    Shape steps);

}  // namespace soybean
