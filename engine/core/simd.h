#pragma once

#include <cstdint>
#include <cstring>

#include "engine/core/box.h"
#include "engine/core/instructions.h"

namespace soybean {

/// Eight floats, in as many registers as the instruction set needs for them.
using Lanes = float __attribute__((vector_size(32)));

template <typename T>
void load(T& value, const float* from) {
  std::memcpy(&value, from, sizeof value);
}

template <typename T>
void store(float* to, const T& value) {
  std::memcpy(to, &value, sizeof value);
}

/// Covers `count` floats by calling `body.operator()<T>(offset)` with T as Lanes, and then as float for the rest.
template <typename Body>
void for_each_lanes(int64_t count, const Body& body) {
  constexpr auto kWidth = static_cast<int64_t>(sizeof(Lanes) / sizeof(float));
  int64_t at = 0;
  for (; at + kWidth <= count; at += kWidth) body.template operator()<Lanes>(at);
  for (; at < count; ++at) body.template operator()<float>(at);
}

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
