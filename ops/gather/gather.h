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

}  // namespace soybean::ops
