#pragma once

#include "ops/gather/gather_body.h"

namespace soybean {

/// indices, x -> y, with the rows of GatherBody.
struct TakeAlongBody {
  static constexpr bool kOneByOne = true;
  GatherTile tile;
  Divisor indices;
  int64_t block = 0;

  SOYBEAN_PORTABLE void begin_row(uint32_t row) { block = indices.quotient(row); }

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    const int64_t picked = tile.row_of(at.operands.template input<int32_t>(0)[at.offset]);
    return At::all(picked < 0 ? 0 : at.element(1, (block * tile.held + picked) * tile.inner + at.column));
  }
};

/// indices, y -> x, which is float32 and starts at zero. There is a row for each outer block.
struct AddAlongBody {
  static constexpr bool kOneByOne = true;
  GatherTile tile;

  template <typename At>
  SOYBEAN_PORTABLE void operator()(const At& at) const {
    for (int64_t i = 0; i < tile.indices; ++i) {
      const int64_t from = (at.row * tile.indices + i) * tile.inner + at.column;
      const int64_t picked = tile.row_of(at.operands.template input<int32_t>(0)[from]);
      if (picked >= 0)
        at.operands.outputs[0][(at.row * tile.held + picked) * tile.inner + at.column] += at.element(1, from);
    }
  }
};

/// x -> the places of each row's largest, the largest and then the earliest first. There is one column.
struct TopPlacesBody {
  static constexpr bool kOneByOne = true;
  static constexpr bool kFloat32 = true;
  int64_t length = 0;
  int64_t count = 0;

  /// Nothing is above a NaN.
  SOYBEAN_PORTABLE static bool is_above(float a, float b) { return a > b || (std::isnan(a) && !std::isnan(b)); }

  template <typename At>
  SOYBEAN_PORTABLE void operator()(const At& at) const {
    const float* x = at.operands.inputs[0] + at.row * length;
    int64_t last = -1;
    for (int64_t turn = 0; turn < count; ++turn) {
      int64_t best = -1;
      for (int64_t i = 0; i < length; ++i) {
        const bool is_left = last < 0 || is_above(x[last], x[i]) || (i > last && !is_above(x[i], x[last]));
        if (is_left && (best < 0 || is_above(x[i], x[best]))) best = i;
      }
      at.operands.outputs[0][at.row * count + turn] = static_cast<float>(last = best);
    }
  }
};

SOYBEAN_ELEMENTWISE(TakeAlongBody);
SOYBEAN_ELEMENTWISE(AddAlongBody);
SOYBEAN_ELEMENTWISE(TopPlacesBody);

}  // namespace soybean
