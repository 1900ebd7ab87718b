#pragma once

#include "ops/kernels/gemm.h"

namespace soybean {

/// One thread's share of a product: C[rows, columns] from `depth` of the sum, and then a chain.
struct GemmPart {
  const Gemm& gemm;
  const float* a;
  const float* b;
  float* c;
  const Chain& chain;
  const Operands& operands;
  Range rows;
  Range columns;
  Range depth;
};

/// Threads share C in multiples of these, which suit the registers of every instruction set.
inline constexpr int64_t kGemmRows = 12;
inline constexpr int64_t kGemmColumns = 32;

void multiply_part(const GemmPart& part);

}  // namespace soybean
