#pragma once

#include <cmath>

#include "engine/device/cuda/launch.h"
#include "ops/pool/pool_tile.h"

namespace soybean {

/// x -> y, and for Max also the choices.
struct PoolBody {
  PoolKind kind;
  PoolTile tile;
  PixelFinder pixels{tile.rows.outputs, tile.columns.outputs};

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    const Pixel y = pixels.of(at.row);
    typename At::Values values = At::all(0);
    typename At::Values chosen = At::all(-1);
    tile.for_each_in_window(y.n, y.row, y.column, [&](float choice, int64_t pixel) {
      const typename At::Values x = at.load(0, pixel + at.column);
      SOYBEAN_UNROLL
      for (int lane = 0; lane < At::kWidth; ++lane) {
        const bool wins = chosen[lane] < 0 || x[lane] > values[lane] || std::isnan(x[lane]);
        values[lane] = kind == PoolKind::Average ? values[lane] + x[lane] : wins ? x[lane] : values[lane];
        chosen[lane] = wins ? choice : chosen[lane];
      }
    });
    if (kind == PoolKind::Average)
      return each([weight = tile.mean_weight(y.row, y.column)](float sum) { return sum * weight; }, values);
    at.store(1, chosen);
    return values;
  }
};

/// dy, and for Max the choices, -> dx. Each element gathers from the windows that hold it, so none needs atomics.
struct PoolGradientBody {
  PoolKind kind;
  PoolTile tile;
  PixelFinder pixels{tile.rows.inputs, tile.columns.inputs};
  Divisor row_stride{tile.rows.stride};
  Divisor column_stride{tile.columns.stride};

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    const Pixel x = pixels.of(at.row);
    const Range rows = windows_holding(tile.rows, row_stride, x.row);
    const Range columns = windows_holding(tile.columns, column_stride, x.column);
    typename At::Values dx = At::all(0);
    for (int64_t p = rows.begin; p < rows.end; ++p) {
      for (int64_t q = columns.begin; q < columns.end; ++q) {
        const int64_t window = tile.y_at(x.n, p, q) + at.column;
        if (kind == PoolKind::Average) {
          dx = each([weight = tile.mean_weight(p, q)](float sum, float dy) { return sum + dy * weight; }, dx,
                    at.load(0, window));
          continue;
        }
        const auto own = static_cast<float>((x.row - tile.rows.input(p, 0)) * tile.columns.size + x.column -
                                            tile.columns.input(q, 0));
        dx = each([own](float sum, float dy, float choice) { return choice == own ? sum + dy : sum; }, dx,
                  at.load(0, window), at.load(1, window));
      }
    }
    return dx;
  }

  SOYBEAN_PORTABLE static Range windows_holding(const Sliding& axis, Divisor stride, int64_t input) {
    const int64_t padded = input + axis.lead;
    if (padded < 0) return {};
    const int64_t end = int64_t{stride.quotient(static_cast<uint32_t>(padded))} + 1;
    return {padded < axis.size ? 0 : stride.quotient(static_cast<uint32_t>(padded - axis.size)) + 1,
            end < axis.outputs ? end : axis.outputs};
  }
};

SOYBEAN_ELEMENTWISE(PoolBody);
SOYBEAN_ELEMENTWISE(PoolGradientBody);

}  // namespace soybean
