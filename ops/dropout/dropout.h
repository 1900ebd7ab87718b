#pragma once

#include <string_view>

#include "engine/graph/tensor.h"

namespace soybean {

/// y = 0 with probability p, and x / (1 - p) otherwise. An element's fate depends on the run's seed, the step, `key`
/// and its place in the whole tensor, never on the tiling or the micro-batches.
Tensor dropout(Tensor x, double p, std::string_view key);

namespace ops {

/// The same with one fate for all of each sample.
Tensor stochastic_depth(Tensor x, double p, std::string_view key);

/// Dropout of x[n, t, c], whose rows have been moved. Each has the fates of the row of the first two dimensions that
/// `rows[n, t]` names, which is int32.
Tensor dropout_of_rows(Tensor x, Tensor rows, double p, std::string_view key);

}  // namespace ops
}  // namespace soybean
