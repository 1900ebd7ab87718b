#pragma once

#include <memory>

#include "engine/device/body.h"
#include "ops/kernels/sliding.h"

namespace soybean {

/// Where a pixel lies in a tile of images.
struct Pixel {
  int64_t n = 0;
  int64_t row = 0;
  int64_t column = 0;
};

/// Finds each pixel's image, row and column from its number.
struct PixelFinder {
  Divisor rows;
  Divisor columns;

  PixelFinder(int64_t height, int64_t width) : rows(height), columns(width) {}

  SOYBEAN_PORTABLE Pixel of(uint32_t pixel) const {
    const uint32_t column = columns.divide(pixel);
    const uint32_t row = rows.divide(pixel);
    return {pixel, row, column};
  }
};

/// Pooling on one tile. A window's choice is the position r * columns.size + s of its largest element.
struct PoolTile {
  int64_t batch = 0;
  int64_t channels = 0;
  Sliding rows;
  Sliding columns;
  /// The rows and columns that count towards a mean: the whole tensor's, with or without its padding.
  Range counted_rows;
  Range counted_columns;

  PoolTile(const Windows& windows, const Box& x, const Box& y, const Shape& whole_x, bool count_padding)
      : batch(y.size(0)),
        channels(y.size(1)),
        rows(windows[0], x[2], y[2]),
        columns(windows[1], x[3], y[3]),
        counted_rows(counted(count_padding ? windows[0] : Window(), whole_x[2], x[2].begin)),
        counted_columns(counted(count_padding ? windows[1] : Window(), whole_x[3], x[3].begin)) {}

  static Range counted(const Window& window, int64_t extent, int64_t tile_start) {
    return {-window.padding - tile_start, extent + window.padding_after() - tile_start};
  }

  /// Where a pixel's channels start in x, and in y.
  SOYBEAN_PORTABLE int64_t x_at(int64_t n, int64_t h, int64_t w) const {
    return ((n * rows.inputs + h) * columns.inputs + w) * channels;
  }
  SOYBEAN_PORTABLE int64_t y_at(int64_t n, int64_t p, int64_t q) const {
    return ((n * rows.outputs + p) * columns.outputs + q) * channels;
  }

  /// Calls `visit(choice, where in x)` for each pixel of a window that is not padding.
  template <typename Visit>
  SOYBEAN_PORTABLE void for_each_in_window(int64_t n, int64_t p, int64_t q, Visit visit) const {
    for (int64_t r = 0; r < rows.size; ++r) {
      if (!rows.holds(rows.input(p, r))) continue;
      for (int64_t s = 0; s < columns.size; ++s) {
        if (!columns.holds(columns.input(q, s))) continue;
        visit(static_cast<float>(r * columns.size + s), x_at(n, rows.input(p, r), columns.input(q, s)));
      }
    }
  }

  /// One over the divisor of a window's mean.
  SOYBEAN_PORTABLE float mean_weight(int64_t p, int64_t q) const {
    const auto length = [](int64_t first, int64_t size, Range range) {
      return (first + size < range.end ? first + size : range.end) - (first > range.begin ? first : range.begin);
    };
    return 1 / static_cast<float>(length(rows.input(p, 0), rows.size, counted_rows) *
                                  length(columns.input(q, 0), columns.size, counted_columns));
  }
};

enum class PoolKind { Max, Average };

/// x -> y, and for Max also the choices.
std::unique_ptr<Kernel> cpu_pool(PoolKind kind, const PoolTile& tile);
/// dy, and for Max the choices, -> dx.
std::unique_ptr<Kernel> cpu_pool_gradient(PoolKind kind, const PoolTile& tile);

}  // namespace soybean
