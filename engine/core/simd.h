// Loops that the compiler vectorises, since their bodies also run on GPUs or are plain copies. Those that are written
// in vectors use Highway: see ops/kernels/vectors.h.

#pragma once

#include <cstdint>

#include "engine/core/box.h"
#include "engine/core/instructions.h"

namespace soybean {

/// A loop whose iterations are independent, so that it is vectorised even where an output is also an input.
template <typename Body>
void vectorised(Range range, const Body& body) {
#pragma omp simd
  for (int64_t i = range.begin; i < range.end; ++i) body(i);
}

#ifdef __x86_64__
template <typename Body>
[[gnu::target("avx2,fma"), gnu::flatten]] void run_with_avx2(const Body& body) {
  body();
}

template <typename Body>
[[gnu::target("avx512f,avx512vl,avx512dq,avx512bw,avx2,fma"), gnu::flatten]] void run_with_avx512(const Body& body) {
  body();
}
#endif

/// Runs `body`, with all that it inlines compiled for `instruction_set()`.
template <typename Body>
void with_best_instructions(const Body& body) {
#ifdef __x86_64__
  const InstructionSet set = instruction_set();
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)  // Their builds leave it out.
  if (set == InstructionSet::Avx512) return run_with_avx512(body);
#endif
  if (set == InstructionSet::Avx2) return run_with_avx2(body);
#endif
  body();
}

}  // namespace soybean
