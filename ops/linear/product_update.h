#pragma once

#include <memory>

#include "engine/graph/op.h"
#include "ops/kernels/gemm.h"

namespace soybean {

/// dy, x, w, states -> w, states: computes dw = dyᵀ·x a block of rows at a time and runs `update`, an UpdateOp, on
/// each while it is in the cache. A linear layer's gradient, often most of a model, is then never stored.
std::shared_ptr<const Op> product_with_update(std::shared_ptr<const Op> product, std::shared_ptr<const Op> update);

}  // namespace soybean
