#pragma once

#include "engine/core/box.h"
#include "engine/core/error.h"
#include "engine/device/body.h"

namespace soybean {

/// Throws InputError if there are over kMostRows rows.
inline Grid checked_grid(int64_t rows, int64_t columns) {
  if (rows > kMostRows)
    throw InputError("a tile has {} rows, and the limit is {}. Lower --batch or add devices.", rows, kMostRows);
  return {rows, columns};
}

/// A tile whose columns are its innermost dimension: the channels, if it is channels-last.
inline Grid grid_of(const Box& box) {
  const int64_t columns = box.rank() == 0 ? 1 : box.size(box.dim_at(box.rank() - 1));
  return checked_grid(box.volume() / columns, columns);
}

/// A tile as one row.
inline Grid flat_grid(const Box& box) { return {1, box.volume()}; }

}  // namespace soybean
