#pragma once

#include "engine/graph/tensor.h"

namespace soybean {

/// y[n, ..., k] = sum over c of x[n, ..., c] * w[k, c].
Tensor linear(Tensor x, Tensor w);

namespace ops {

/// The same with a weight that is stored as w[c, k], as GPT-2 has them. With w[c, parts, k], as for queries, keys and
/// values together, it gives y[n, ..., parts, k], and a device has the same outputs of each part.
Tensor project(Tensor x, Tensor w);

/// y[n, ..., parts, k] from w[parts, k, c].
Tensor linear_in_parts(Tensor x, Tensor w);

/// The values [k, c] of a frozen matrix that is held as NF4: int32 `words` [k, c / block, 1 + block / 8], as
/// engine/core/stored_form.h lays them out. `linear` multiplies by them without ever storing them.
Tensor from_nf4(Tensor words, int64_t block);

}  // namespace ops
}  // namespace soybean
