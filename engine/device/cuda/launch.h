// The three ways that the project starts a kernel on a GPU. engine/device/body.h says what their bodies are.
#pragma once

#include <stdexcept>

#include "engine/device/body.h"

namespace soybean {

struct Launch {
  Grid grid;
  ElementType type = ElementType::Float32;
  Operands operands;
  Stream* stream = nullptr;
  /// The pass's state, in the GPU's memory; only for a body that has `prepare`.
  const PassState* pass = nullptr;
  Chain chain = {};
  /// Spots are several elements wide if the columns and the operands' addresses allow, unless this forbids it.
  bool one_by_one = false;
};

/// The rows of a grid as `sets` equal blocks, each summed by itself. That is done in `parts`, which are then added up.
struct ColumnParts {
  int64_t sets = 1;
  int64_t parts = 1;

  /// Enough parts to fill a GPU, and the same on every GPU, so that the order of the sums is too.
  ColumnParts(Grid grid, int64_t set_count) : sets(set_count) {
    const int64_t blocks = (grid.columns + 255) / 256 * sets;
    parts = std::clamp<int64_t>(grid.rows / sets / 128, 1, std::max<int64_t>(1024 / blocks, 1));
  }
};

#ifdef SOYBEAN_WITH_CUDA
template <typename Body>
void launch_elementwise(const Body& body, const Launch& launch);

/// `workspace` has Body::kSums floats for each column of each part of each set.
template <typename Body>
void launch_column_sums(const Body& body, const Launch& launch, ColumnParts parts, float* workspace);

/// Only the grid's first `elements` count, so that the last row may be short.
template <typename Body>
void launch_row_reduction(const Body& body, const Launch& launch, int64_t elements);
#else
[[noreturn]] inline void launch_elementwise(const auto&... /*arguments*/) {
  throw std::logic_error("this build has no CUDA back end");
}
[[noreturn]] inline void launch_column_sums(const auto&... /*arguments*/) { launch_elementwise(); }
[[noreturn]] inline void launch_row_reduction(const auto&... /*arguments*/) { launch_elementwise(); }
#endif

}  // namespace soybean

// One of these follows each body in its `*_body.h`, inside namespace soybean. The files that define the launchers
// include all of those, and so compile each body's; anywhere else these do nothing.
#ifdef SOYBEAN_COMPILES_LAUNCHES
#define SOYBEAN_ELEMENTWISE(...) template void launch_elementwise(const __VA_ARGS__&, const Launch&)
#define SOYBEAN_COLUMN_SUMS(...) \
  template void launch_column_sums(const __VA_ARGS__&, const Launch&, ColumnParts, float*)
#define SOYBEAN_ROW_REDUCTION(...) template void launch_row_reduction(const __VA_ARGS__&, const Launch&, int64_t)
#else
#define SOYBEAN_ELEMENTWISE(...) static_assert(true)
#define SOYBEAN_COLUMN_SUMS(...) static_assert(true)
#define SOYBEAN_ROW_REDUCTION(...) static_assert(true)
#endif
