#pragma once

#include "engine/core/stored_form.h"
#include "engine/device/body.h"
#include "engine/device/cuda/launch.h"

namespace soybean {

/// A tile of x as [outer, held, inner], and of the indices that pick from it.
struct GatherTile {
  int64_t first = 0;
  int64_t held = 0;
  int64_t extent = 0;
  int64_t inner = 0;
  int64_t indices = 0;
  /// A row that is left out, or -1.
  int64_t skipped = -1;

  /// Among the rows that the tile holds, or -1.
  SOYBEAN_PORTABLE int64_t row_of(int32_t place) const {
    const int64_t row = (place < 0 ? place + extent : place) - first;
    return row >= 0 && row < held && row + first != skipped ? row : -1;
  }
};

/// indices, x -> y, with a row for each place of each outer block.
struct GatherBody {
  GatherTile tile;
  Divisor indices;
  int64_t start = 0;
  bool is_held = false;

  SOYBEAN_PORTABLE void begin_row(uint32_t row, const Operands& operands) {
    const int64_t picked = tile.row_of(operands.input<int32_t>(0)[indices.divide(row)]);
    is_held = picked >= 0;
    start = (row * tile.held + (is_held ? picked : 0)) * tile.inner;
  }

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    return each([&](float x) { return is_held ? x : 0.0F; }, at.load(1, start + at.column));
  }
};

/// The same for an x that is stored in 16 bits, in a float32 tile.
struct StoredGatherBody : GatherBody {
  static constexpr bool kFloat32 = true;
  StoredForm form;

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    return At::by_lane(
        [&](int lane) { return is_held ? form.value(at.operands.inputs[1], start + at.column + lane) : 0.0F; });
  }
};

/// On a GPU, the gradient is summed in the order of the sorted indices, so that it needs no atomics. A *key* has an
/// index's row in its upper half, and the index's place in the lower. The keys of one row are a *run*.
struct SortedIndices {
  /// A long run is summed in pieces, which start at multiples of this.
  static constexpr int64_t kPiece = 32;
  static constexpr unsigned kPlaceBits = 32;

  GatherTile tile;

  SOYBEAN_PORTABLE int64_t pieces() const { return (tile.indices + kPiece - 1) / kPiece; }
  SOYBEAN_PORTABLE static int64_t row_of(uint64_t key) { return static_cast<int64_t>(key >> kPlaceBits); }

  /// The sum of dy from key `first` to the end of its run or piece. The first inputs are the sorted keys and dy.
  template <typename At>
  SOYBEAN_PORTABLE typename At::Values sum_from(const At& at, int64_t block, int64_t first) const {
    const uint64_t* keys = at.operands.template input<uint64_t>(0);
    typename At::Values sum = At::all(0);
    int64_t i = first;
    do {
      const int64_t place = static_cast<uint32_t>(keys[i]);
      sum = each([](float a, float b) { return a + b; }, sum,
                 at.load(1, (block * tile.indices + place) * tile.inner + at.column));
      ++i;
    } while (i < tile.indices && i % kPiece != 0 && row_of(keys[i]) == row_of(keys[first]));
    return sum;
  }
};

/// indices -> keys. One that the tile does not hold gets the row after its last.
struct IndexKeys : SortedIndices {
  static constexpr bool kOneByOne = true;
  static constexpr bool kFloat32 = true;

  template <typename At>
  SOYBEAN_PORTABLE void operator()(const At& at) const {
    const int64_t row = tile.row_of(at.operands.template input<int32_t>(0)[at.offset]);
    at.operands.template output<uint64_t>(0)[at.offset] =
        static_cast<uint64_t>(row < 0 ? tile.held : row) << kPlaceBits | static_cast<uint64_t>(at.offset);
  }
};

/// sorted keys, dy -> in float32, the sum of each piece that goes on with a run. Its rows are [blocks, pieces].
struct PieceSums : SortedIndices {
  Divisor pieces_in_block;

  template <typename At>
  SOYBEAN_PORTABLE void operator()(const At& at) const {
    uint32_t block = at.row;
    const int64_t first = pieces_in_block.divide(block) * kPiece;
    const uint64_t* keys = at.operands.template input<uint64_t>(0);
    if (first > 0 && row_of(keys[first]) == row_of(keys[first - 1]) && row_of(keys[first]) < tile.held)
      at.store_float(0, sum_from(at, block, first));
  }
};

/// sorted keys, dy, those sums -> dx, which is float32 and starts at zero. Its rows are [blocks, keys], and the first
/// key of each run writes that run's row.
struct RunSums : SortedIndices {
  Divisor keys_in_block;

  template <typename At>
  SOYBEAN_PORTABLE void operator()(const At& at) const {
    uint32_t block = at.row;
    const int64_t first = keys_in_block.divide(block);
    const uint64_t* keys = at.operands.template input<uint64_t>(0);
    const int64_t row = row_of(keys[first]);
    if (row == tile.held || (first > 0 && row_of(keys[first - 1]) == row)) return;
    typename At::Values sum = sum_from(at, block, first);
    for (int64_t piece = first / kPiece + 1; piece < pieces() && row_of(keys[piece * kPiece]) == row; ++piece)
      sum = each([](float a, float b) { return a + b; }, sum,
                 at.load_float(2, (block * pieces() + piece) * tile.inner + at.column));
    store_pack(at.operands.outputs[0] + (block * tile.held + row) * tile.inner + at.column, sum);
  }
};

SOYBEAN_ELEMENTWISE(GatherBody);
SOYBEAN_ELEMENTWISE(StoredGatherBody);
SOYBEAN_ELEMENTWISE(IndexKeys);
SOYBEAN_ELEMENTWISE(PieceSums);
SOYBEAN_ELEMENTWISE(RunSums);

}  // namespace soybean
