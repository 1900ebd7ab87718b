#pragma once

#include "ops/kernels/gemm.h"
#include "ops/kernels/gemm_turns.h"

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
  /// Where two threads may work on it, and whether this is the second.
  GemmTurns* turns = nullptr;
  bool helps = false;
};

/// Threads share C in multiples of these, which suit the registers of every instruction set.
inline constexpr int64_t kGemmRows = 12;
inline constexpr int64_t kGemmColumns = 32;

/// Whether A has only a few rows, and B is too large for the caches.
inline bool is_thin(const Gemm& gemm) {
  return gemm.m <= kThinRows && !gemm.a_transposed && std::min(gemm.n, gemm.k) >= 512 && gemm.n * gemm.k >= 1 << 19;
}

/// Highway's name for the version of these that runs.
std::string_view dispatched_target();

void multiply_part(const GemmPart& part);
void multiply_part(const GemmPart& part, const StripReader& reader);

}  // namespace soybean
