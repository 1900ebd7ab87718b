#pragma once

#include <algorithm>

#include "engine/device/body.h"
#include "engine/device/cuda/launch.h"

namespace soybean {

/// x -> y, or dy -> dx. Both are [outer, positions, inner], with a row for each position of each outer block.
struct ResampleBody {
  double scale = 1;
  double shift = 0;
  /// If false, each value is taken from the position at or below `scale * i + shift`.
  bool is_linear = true;
  bool is_gradient = false;
  /// The positions in the whole input.
  int64_t extent = 0;
  /// The positions of the tile that is read, and of the tile that is written.
  int64_t read_first = 0;
  int64_t read_count = 0;
  int64_t written_first = 0;
  Divisor written_count;
  int64_t inner = 0;

  // For one row: its position, where its block starts, and the positions that may count.
  int64_t place = 0;
  int64_t start = 0;
  int64_t first = 0;
  int64_t last = 0;

  SOYBEAN_PORTABLE double source_of(int64_t output) const {
    const double at = scale * static_cast<double>(output) + shift;
    return fmin(fmax(is_linear ? at : floor(at), 0.0), static_cast<double>(extent - 1));
  }

  SOYBEAN_PORTABLE void begin_row(uint32_t row) {
    place = written_first + written_count.divide(row);
    start = (row * read_count - read_first) * inner;
    first = read_first;
    last = read_first + read_count - 1;
    if (!is_gradient) {
      first = std::max(first, static_cast<int64_t>(source_of(place)));
      last = std::min(last, static_cast<int64_t>(ceil(source_of(place))));
    } else if (scale > 0) {
      if (place > 0) first = std::max(first, static_cast<int64_t>((static_cast<double>(place - 1) - shift) / scale));
      if (place + 1 < extent)
        last = std::min(last, static_cast<int64_t>((static_cast<double>(place + 1) - shift) / scale) + 1);
    }
  }

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    typename At::Values sum = At::all(0);
    for (int64_t other = first; other <= last; ++other) {
      const double gap = source_of(is_gradient ? other : place) - static_cast<double>(is_gradient ? place : other);
      const auto weight = static_cast<float>(1 - fabs(gap));
      if (weight > 0)
        sum =
            each([=](float a, float b) { return a + weight * b; }, sum, at.load(0, start + other * inner + at.column));
    }
    return sum;
  }
};

SOYBEAN_ELEMENTWISE(ResampleBody);

}  // namespace soybean
