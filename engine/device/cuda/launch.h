// The ways that the project starts a kernel on a GPU. engine/device/body.h says what their bodies are.
#pragma once

#include <span>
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

/// One body of a RowPass, with its own operands.
template <typename Body>
struct RowStage {
  Body body;
  Operands operands = {};
  Chain chain = {};
};

/// A row reduction between two element-wise bodies that give values and have no coefficients, all in one kernel. The
/// last may read what the reduction has finished for its row. The first is left out if it has no output.
template <typename First, typename Sums, typename Last>
struct RowPass {
  RowStage<First> first;
  RowStage<Sums> sums;
  RowStage<Last> last;
};

/// Sorts `count` keys, stably, by their bits from `first_bit` up to `end_bit`.
struct KeySort {
  int64_t count = 0;
  int first_bit = 0;
  int end_bit = 64;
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

/// The launch's operands are all those of the stages.
template <typename First, typename Sums, typename Last>
void launch_row_pass(const RowPass<First, Sums, Last>& pass, const Launch& launch);

/// For the calling thread's GPU.
int64_t sort_workspace_bytes(KeySort sort);
void launch_sort(KeySort sort, const uint64_t* keys, uint64_t* sorted, std::span<std::byte> workspace, Stream& stream);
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
#define SOYBEAN_ROW_PASS(...) template void launch_row_pass(const RowPass<__VA_ARGS__>&, const Launch&)
#else
#define SOYBEAN_ROW_PASS(...) static_assert(true)
#define SOYBEAN_ELEMENTWISE(...) static_assert(true)
#define SOYBEAN_COLUMN_SUMS(...) static_assert(true)
#define SOYBEAN_ROW_REDUCTION(...) static_assert(true)
#endif
