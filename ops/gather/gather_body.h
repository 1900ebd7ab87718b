#pragma once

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

/// indices, dy -> dx, which is float32 and starts at zero. A GPU's thread owns the rows of one of kLanes residues and
/// passes over all indices in turn, so that no two add to one element, and the order of each sum is fixed.
struct ScatterBody {
  static constexpr uint32_t kLanes = 512;
  GatherTile tile;
  /// The residues that there are.
  uint32_t lanes = 1;

  template <typename At>
  SOYBEAN_PORTABLE void operator()(const At& at) const {
    const int64_t block = at.row / lanes;
    const uint32_t lane = at.row % lanes;
    for (int64_t i = 0; i < tile.indices; ++i) {
      const int64_t row = tile.row_of(at.operands.template input<int32_t>(0)[i]);
      if (row < 0 || static_cast<uint32_t>(row) % kLanes != lane) continue;
      float* sum = at.operands.outputs[0] + (block * tile.held + row) * tile.inner + at.column;
      store_pack(sum, each([](float a, float b) { return a + b; }, load_pack<At::kWidth>(sum),
                           at.load(1, (block * tile.indices + i) * tile.inner + at.column)));
    }
  }
};

SOYBEAN_ELEMENTWISE(GatherBody);
SOYBEAN_ELEMENTWISE(ScatterBody);

}  // namespace soybean
