// What each of a GPU's threads does in the launchers. It is portable, so that the tests run it on the host too.

#pragma once

#include "engine/core/shape.h"
#include "engine/device/cuda/launch.h"

namespace soybean {

inline constexpr int kBlockThreads = 256;
inline constexpr int kWarpThreads = 32;

/// Calls `visit.operator()<T, W>()` with the type and the widest spot that a launch allows.
template <typename Body, typename Visit>
void with_spot(const Launch& launch, int64_t elements, Visit visit) {
  const auto choose = [&]<typename T>(T) {
    if constexpr (!requires { Body::kOneByOne; }) {
      constexpr int kWide = 16 / sizeof(T);
      uintptr_t addresses = 0;
      for (const float* input : launch.operands.inputs) addresses |= reinterpret_cast<uintptr_t>(input);
      for (const float* output : launch.operands.outputs) addresses |= reinterpret_cast<uintptr_t>(output);
      if (!launch.one_by_one && addresses % 16 == 0 && launch.grid.columns % kWide == 0 && elements % kWide == 0)
        return visit.template operator()<T, kWide>();
    }
    visit.template operator()<T, 1>();
  };
  if constexpr (requires { Body::kFloat32; }) {
    choose(float());
  } else {
    with_floating_type(launch.type, choose);
  }
}

struct Pair {
  uint32_t x = 0;
  uint32_t y = 0;
};

/// Blocks of threads over a grid. A thread keeps to the same few columns, so that it finds them with no division and
/// works out their coefficients once. Along x, threads take neighbouring spots of a row, and along y, rows.
struct Geometry {
  Pair threads;
  Pair blocks;
  uint32_t rows = 0;
  int64_t columns = 0;

  Geometry(Grid grid, int width, int most_across) : rows(static_cast<uint32_t>(grid.rows)), columns(grid.columns) {
    const int64_t spots = columns / width;
    blocks.x = static_cast<uint32_t>(divide_up(spots, most_across));
    // Whole warps, where a row is long, keep every warp's loads aligned.
    threads.x = static_cast<uint32_t>(blocks.x > 8 ? most_across : divide_up(spots, blocks.x));
    threads.y = kBlockThreads / threads.x;
  }

  template <typename Body>
  static Geometry for_elements(Grid grid, int width) {
    constexpr bool kHasCoefficients = coefficient_count<Body>() > 0;
    Geometry geometry(grid, width, kBlockThreads);
    const int64_t all = divide_up(grid.rows, geometry.threads.y);
    // A thread with coefficients takes up to 16 rows, so long as that leaves blocks enough for any GPU.
    const int64_t turns = kHasCoefficients ? std::clamp<int64_t>(all * geometry.blocks.x / 2048, 1, 16) : 1;
    geometry.blocks.y = static_cast<uint32_t>(std::min<int64_t>(divide_up(all, turns), 65535));
    return geometry;
  }

  /// `rows` are those of one set. Blocks along x cover the columns of each set in turn, and along y are the parts.
  static Geometry for_sums(Grid grid, int width, ColumnParts parts) {
    Geometry geometry({grid.rows / parts.sets, grid.columns}, width, kWarpThreads);
    geometry.blocks = {static_cast<uint32_t>(geometry.blocks.x * parts.sets), static_cast<uint32_t>(parts.parts)};
    return geometry;
  }
};

template <typename T, int W, typename Body>
SOYBEAN_PORTABLE void elementwise_thread(const Body& given, const Operands& operands, const Chain& chain,
                                         const PassState* pass, const Geometry& geometry, Pair block, Pair thread) {
  Spot<T, W, coefficient_count<Body>()> at{operands, block.y * geometry.threads.y + thread.y,
                                           (int64_t{block.x} * geometry.threads.x + thread.x) * W};
  if (at.column >= geometry.columns || at.row >= geometry.rows) return;
  LocalBody<Body> body = given;
  prepare_body(body, pass);
  set_coefficients(body, at);
  if constexpr (requires { body.once(Spot<T, 1>{operands}); }) {
    for (int lane = 0; lane < W && at.row == 0; ++lane) body.once(Spot<T, 1>{operands, 0, at.column + lane});
  }
  for (; at.row < geometry.rows; at.row += geometry.blocks.y * geometry.threads.y) {
    at.offset = at.row * geometry.columns + at.column;
    begin_row(body, at.row, operands);
    if constexpr (GivesValues<Body>) {
      at.store(0, apply_chain(chain, body(at), at));
    } else {
      body(at);
    }
  }
}

/// A block's share of column sums. Each thread adds up some rows into `shared`; once all have, they add up those.
template <typename T, int W, typename Body>
struct ColumnBlock {
  static constexpr int kSums = Body::kSums;
  static constexpr int kSharedFloats = kBlockThreads * kSums * W;

  const Geometry& geometry;
  uint32_t set;
  int64_t first_column;
  uint32_t part;

  SOYBEAN_PORTABLE ColumnBlock(const Geometry& shape, uint32_t sets, Pair block)
      : geometry(shape),
        set(block.x / (shape.blocks.x / sets)),
        first_column(int64_t{block.x - set * (shape.blocks.x / sets)} * shape.threads.x * W),
        part(block.y) {}

  SOYBEAN_PORTABLE void sum_rows(const Body& body, const Operands& operands, Pair thread, float* shared) const {
    Spot<T, W, coefficient_count<Body>()> at{operands, 0, first_column + int64_t{thread.x} * W};
    if (at.column >= geometry.columns) return;
    set_coefficients(body, at);
    std::array<Pack<W>, kSums> sums{};
#ifdef __CUDA_ARCH__
#pragma unroll 4
#endif
    for (uint32_t row = part * geometry.threads.y + thread.y; row < geometry.rows;
         row += geometry.blocks.y * geometry.threads.y) {
      at.row = set * geometry.rows + row;
      at.offset = at.row * geometry.columns + at.column;
      const std::array<Pack<W>, kSums> terms = body(at);
      SOYBEAN_UNROLL
      for (int i = 0; i < kSums; ++i) sums[i] = each([](float a, float b) { return a + b; }, sums[i], terms[i]);
    }
    SOYBEAN_UNROLL
    for (int i = 0; i < kSums * W; ++i)
      shared[((thread.y * geometry.threads.x + thread.x) * W + i % W) * kSums + i / W] = sums[i / W][i % W];
  }

  /// `partials` is [sets, columns, kSums, parts].
  SOYBEAN_PORTABLE void sum_threads(Pair thread, const float* shared, float* partials) const {
    const uint32_t width = geometry.threads.x * W * kSums;
    for (uint32_t i = thread.y * geometry.threads.x + thread.x; i < width;
         i += geometry.threads.x * geometry.threads.y) {
      if (first_column + i / kSums >= geometry.columns) return;
      float sum = 0;
      for (uint32_t y = 0; y < geometry.threads.y; ++y) sum += shared[y * width + i];
      partials[((set * geometry.columns + first_column) * kSums + i) * geometry.blocks.y + part] = sum;
    }
  }
};

/// The row reduction that ends column sums: a row for each column of each set, and a column for each part.
template <typename Body>
struct SumOfParts {
  static constexpr bool kOneByOne = true;

  struct Sum {
    std::array<double, Body::kSums> sums{};

    SOYBEAN_PORTABLE Sum operator+(Sum other) const {
      SOYBEAN_UNROLL
      for (int i = 0; i < Body::kSums; ++i) other.sums[i] += sums[i];
      return other;
    }
  };

  Body body;
  const float* partials;
  int64_t columns;
  int64_t parts;

  template <typename At>
  SOYBEAN_PORTABLE Sum operator()(const At& at) const {
    Sum sum;
    SOYBEAN_UNROLL
    for (int i = 0; i < Body::kSums; ++i)
      sum.sums[i] = partials[(int64_t{at.row} * Body::kSums + i) * parts + at.column];
    return sum;
  }

  template <typename At>
  SOYBEAN_PORTABLE void finish(const At& at, Sum sum) const {
    body.finish(At{at.operands, 0, at.row % static_cast<uint32_t>(columns), at.row}, sum.sums);
  }
};

template <typename Body>
void launch_sum_of_parts(const Body& body, Launch launch, ColumnParts parts, const float* partials) {
  const SumOfParts<Body> rest{body, partials, launch.grid.columns, parts.parts};
  launch.grid = {parts.sets * launch.grid.columns, parts.parts};
  launch_row_reduction(rest, launch, launch.grid.elements());
}

/// What one thread of a row's warp adds up: a stretch at a time, so that many small terms are not each lost against a
/// large one.
template <typename T, int W, typename Body>
SOYBEAN_PORTABLE typename Body::Sum row_thread(const Body& given, const Operands& operands, int64_t columns,
                                               int64_t elements, uint32_t row, int thread) {
  LocalBody<Body> body = given;
  begin_row(body, row, operands);
  typename Body::Sum sum{};
  const int64_t start = row * columns;
  const int64_t end = elements - start < columns ? elements - start : columns;
  for (int64_t column = thread * W; column < end;) {
    typename Body::Sum stretch{};
    for (int spot = 0; spot < 16 && column < end; ++spot, column += kWarpThreads * W)
      stretch = stretch + body(Spot<T, W>{operands, row, column, start + column});
    sum = sum + stretch;
  }
  return sum;
}

/// One thread's part of an element-wise stage of a RowPass. It has the same spots as in `row_thread`, so it reads there
/// only what it has written itself.
template <typename T, int W, typename Body>
SOYBEAN_PORTABLE void row_stage_thread(const RowStage<Body>& stage, const PassState* pass, int64_t columns,
                                       uint32_t row, int thread) {
  if (stage.operands.outputs[0] == nullptr) return;
  LocalBody<Body> body = stage.body;
  prepare_body(body, pass);
  begin_row(body, row, stage.operands);
  for (int64_t column = int64_t{thread} * W; column < columns; column += kWarpThreads * W) {
    const Spot<T, W> at{stage.operands, row, column, row * columns + column};
    at.store(0, apply_chain(stage.chain, body(at), at));
  }
}

}  // namespace soybean
