#pragma once

#include <optional>
#include "engine/graph/tensor.h"

namespace soybean::ops {

/// y[a..., i..., b...] = x[a..., indices[i...], b...], where `dim` is the gathered one. Indices are int32, and one
/// below 0 counts from the end. Places that are an input are checked to be from 0 to the extent; any other beyond it
/// gives zeros.
///
/// Split along `dim`, each device gives zeros for the indices that it lacks, and so a partial sum.
Tensor gather(Tensor x, Tensor indices, int dim);

/// y[n, ..., c] = table[ids[n, ...], c], in the precision of products. The row `padding` gets no gradient from it.
Tensor embedding(Tensor ids, Tensor table, std::optional<int64_t> padding = {});

/// The reverse of `gather`: y[a..., j, b...] is the sum of x[a..., i..., b...] where indices[i...] is j, below
/// `extent`.
Tensor scatter_add(Tensor x, Tensor indices, int dim, int64_t extent);

/// y[a..., i, b...] = x[a..., indices[a..., i, b...], b...], with indices as `gather` takes them.
Tensor take_along(Tensor x, Tensor indices, int dim);

/// Its reverse: y[a..., j, b...] is the sum of x[a..., i, b...] where indices[a..., i, b...] is j, below `extent`.
Tensor add_along(Tensor x, Tensor indices, int dim, int64_t extent);

inline constexpr int64_t kMostRanked = 1024;

/// The places of the `count` largest in each row, as float32, in falling order if it `sorts`. Which of equal values
/// come first is not specified. A row may have up to kMostRanked elements.
Tensor top_places(Tensor x, int64_t count, bool sorts);

}  // namespace soybean::ops
