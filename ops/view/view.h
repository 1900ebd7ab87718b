#pragma once

#include <array>
#include <vector>

#include "engine/graph/tensor.h"

// Ops that only move elements. A dimension below 0 counts from the end.

namespace soybean {

/// A reshape to y[n, (c, h, w)], and likewise for any other rank. A matrix is returned as it is.
Tensor flatten(Tensor x);

/// A reshape of vectors to images of shape (c, h, w).
Tensor unflatten(Tensor x, const std::array<int64_t, 3>& image);

/// A permutation of an image's three dimensions: dimension 1 + i of y is dimension 1 + order[i] of x.
Tensor transpose(Tensor x, const std::array<int, 3>& order);

namespace ops {

/// The same elements, in row-major order, in another shape. It copies nothing where the storage order allows.
Tensor reshape(Tensor x, const Shape& shape);

/// Dimension i of the result is dimension `order[i]` of x.
Tensor permute(Tensor x, const std::vector<int>& order);

/// x with one dimension moved to another position.
Tensor move_dim(Tensor x, int from, int to);

/// x itself, from a group of its own.
Tensor own_copy(Tensor x);

/// x itself, through which no gradient passes.
Tensor detach(Tensor x);

/// The indices first, first + step and so on along `dim`, `count` in all. The step may be negative.
Tensor slice(Tensor x, int dim, int64_t first, int64_t count, int64_t step = 1);

/// Consecutive parts along `dim`, whose sizes add up to its extent.
Tensors split(Tensor x, int dim, const Shape& sizes);

/// Each index along `dim`, without that dimension.
Tensors unbind(Tensor x, int dim);

}  // namespace ops
}  // namespace soybean
