#pragma once

#include <unistd.h>

#include "ops/kernels/gemm.h"
#include "ops/kernels/gemm_turns.h"

namespace soybean {

/// One thread's share of a product: C[rows, columns] from `depth` of the sum, and then a chain.
struct GemmPart {
  /// A second product for the same C, which passes `can_add_to`.
  struct Addend {
    const Gemm* gemm = nullptr;
    const float* a = nullptr;
    const float* b = nullptr;

    Range depth() const { return {0, gemm != nullptr ? gemm->k : 0}; }
  };

  const Gemm& gemm;
  const float* a;
  const float* b;
  float* c;
  const Chain& chain;
  const Operands& operands;
  Range rows;
  Range columns;
  Range depth;
  Addend addend = {};
  /// Where a product of bfloat16s goes. Its `c` only holds sums that are not complete.
  BFloat16* rounded = nullptr;
  /// `turns` is set where two threads may work on the part, and `helps` says that this is the second.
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

inline constexpr int64_t kMostSwappedRows = 128;

/// Whether A has so few rows that packing B would cost more than transposing A and C (gemm_thin.h). Of several small
/// products, each would start with a B that has not been fetched.
inline bool swaps(const Gemm& gemm) {
  // Read down its columns, such a B would fall into a few sets of the caches.
  if (!gemm.b_transposed && gemm.b_stride % 1024 == 0) return false;
  return gemm.m <= kMostSwappedRows && !gemm.a_transposed && std::min(gemm.n, gemm.k) >= 128 && !gemm.b_stored &&
         gemm.type == ElementType::Float32 && (gemm.steps[1] == 0 || is_thin(gemm));
}

/// The floats in a packed block of B: three eighths of the second cache, which leaves room for the next block on its
/// way.
inline int64_t packed_b_size() {
  static const int64_t size = std::clamp<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE), 1 << 19, 1 << 21) * 3 / 32;
  return size;
}

/// The most steps of the sum (gemm_steps.h) that any block has.
inline constexpr int64_t kGemmSteps = 384;

/// The most steps that a block of this product has.
inline int64_t steps_in_block(const Gemm& gemm) {
  // A B that is used only a few times is taken in long runs of a few rows, which memory gives faster.
  if (is_thin(gemm) && !gemm.b_transposed) return 48;
  // A transposed A's many rows, and the next ones on their way, share the second cache with B.
  return gemm.a_transposed ? std::min(kGemmSteps, packed_b_size() / 256) : kGemmSteps;
}

/// Highway's name for the version of `multiply_part` that runs.
std::string_view dispatched_target();

void multiply_part(const GemmPart& part);
void multiply_part(const GemmPart& part, const StripReader& reader);

}  // namespace soybean
