#pragma once

#include "engine/device/cuda/launch.h"
#include "ops/pool/pool_tile.h"

namespace soybean {

/// x -> y, and for Max also the choices.
struct PoolBody {
  PoolKind kind;
  PoolTile tile;

  SOYBEAN_PORTABLE void operator()(int64_t i, const Operands& t) const {
    const Place y = Place::of(i, tile.rows.outputs, tile.columns.outputs, tile.channels);
    float value = 0;
    float chosen = -1;
    tile.for_each_in_window(y.n, y.row, y.column, [&](float choice, int64_t at) {
      const float x = t.inputs[0][at + y.channel];
      if (kind == PoolKind::Average) {
        value += x;
      } else if (chosen < 0 || x > value || std::isnan(x)) {
        value = x;
        chosen = choice;
      }
    });
    t.outputs[0][i] = kind == PoolKind::Average ? value * tile.mean_weight(y.row, y.column) : value;
    if (kind == PoolKind::Max) t.outputs[1][i] = chosen;
  }
};

/// dy, and for Max the choices, -> dx. Each element gathers from the windows that hold it, so none needs atomics.
struct PoolGradientBody {
  PoolKind kind;
  PoolTile tile;

  SOYBEAN_PORTABLE void operator()(int64_t i, const Operands& t) const {
    const Place x = Place::of(i, tile.rows.inputs, tile.columns.inputs, tile.channels);
    const Range rows = windows_holding(tile.rows, x.row);
    const Range columns = windows_holding(tile.columns, x.column);
    float dx = 0;
    for (int64_t p = rows.begin; p < rows.end; ++p) {
      for (int64_t q = columns.begin; q < columns.end; ++q) {
        const int64_t at = tile.y_at(x.n, p, q) + x.channel;
        const int64_t choice =
            (x.row - tile.rows.input(p, 0)) * tile.columns.size + x.column - tile.columns.input(q, 0);
        if (kind == PoolKind::Average) {
          dx += t.inputs[0][at] * tile.mean_weight(p, q);
        } else if (t.inputs[1][at] == static_cast<float>(choice)) {
          dx += t.inputs[0][at];
        }
      }
    }
    t.outputs[0][i] = dx;
  }

  SOYBEAN_PORTABLE static Range windows_holding(const Sliding& axis, int64_t input) {
    const int64_t padded = input + axis.lead;
    return {padded < axis.size ? 0 : (padded - axis.size) / axis.stride + 1,
            std::min(padded / axis.stride + 1, axis.outputs)};
  }
};

SOYBEAN_LAUNCHABLE(PoolBody);
SOYBEAN_LAUNCHABLE(PoolGradientBody);

}  // namespace soybean
