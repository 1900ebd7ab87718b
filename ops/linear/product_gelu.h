#pragma once

#include <optional>

#include "engine/program/program.h"
#include "ops/kernels/gemm.h"

namespace soybean {

/// One kernel for `product`, which runs `gemm` and adds any bias, and `next`, if that is GELU's tanh form or its
/// gradient. cuBLASLt has those as epilogues.
std::optional<Compute> product_with_gelu(const Gemm& gemm, const Compute& product, const Compute& next,
                                         bool only_reader);

}  // namespace soybean
