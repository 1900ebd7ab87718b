#pragma once

#include "engine/device/cuda/launch.h"
#include "ops/pool/pool_tile.h"

namespace soybean {

/// One axis of adaptive pooling, on a tile that holds some of the inputs and all the outputs.
struct AdaptiveAxis {
  int64_t inputs = 0;
  int64_t outputs = 0;
  int64_t first_held = 0;
  int64_t held = 0;

  /// The inputs of output p, as PyTorch picks them.
  SOYBEAN_PORTABLE int64_t begin(int64_t p) const { return p * inputs / outputs; }
  SOYBEAN_PORTABLE int64_t end(int64_t p) const { return ((p + 1) * inputs + outputs - 1) / outputs; }
  /// The inputs of output p, as far as the tile holds them and counted from its start.
  SOYBEAN_PORTABLE int64_t held_begin(int64_t p) const { return begin(p) > first_held ? begin(p) - first_held : 0; }
  SOYBEAN_PORTABLE int64_t held_end(int64_t p) const { return end(p) - first_held < held ? end(p) - first_held : held; }
  /// The outputs that the tile's input h is in.
  SOYBEAN_PORTABLE int64_t first_output(int64_t h) const { return (first_held + h) * outputs / inputs; }
  SOYBEAN_PORTABLE int64_t end_output(int64_t h) const {
    return ((first_held + h + 1) * outputs + inputs - 1) / inputs;
  }
};

struct AdaptivePoolTile {
  AdaptiveAxis rows;
  AdaptiveAxis columns;
  int64_t channels = 0;

  SOYBEAN_PORTABLE float weight(int64_t p, int64_t q) const {
    return 1 / static_cast<float>((rows.end(p) - rows.begin(p)) * (columns.end(q) - columns.begin(q)));
  }
};

/// x -> y. `visit(row, weight)` gets each row of x that goes into a row of y.
struct AdaptivePoolTaps : AdaptivePoolTile {
  PixelFinder pixels{rows.outputs, columns.outputs};

  template <typename Visit>
  SOYBEAN_PORTABLE void operator()(uint32_t row, Visit visit) const {
    const auto [n, p, q] = pixels.of(row);
    const float share = weight(p, q);
    for (int64_t h = rows.held_begin(p), bottom = rows.held_end(p); h < bottom; ++h) {
      for (int64_t w = columns.held_begin(q), right = columns.held_end(q); w < right; ++w)
        visit((n * rows.held + h) * columns.held + w, share);
    }
  }
};

/// dy -> dx. `visit(row, weight)` gets each row of dy that goes into a row of dx.
struct AdaptivePoolGradientTaps : AdaptivePoolTile {
  PixelFinder pixels{rows.held, columns.held};

  template <typename Visit>
  SOYBEAN_PORTABLE void operator()(uint32_t row, Visit visit) const {
    const auto [n, h, w] = pixels.of(row);
    for (int64_t p = rows.first_output(h); p < rows.end_output(h); ++p) {
      for (int64_t q = columns.first_output(w); q < columns.end_output(w); ++q)
        visit((n * rows.outputs + p) * columns.outputs + q, weight(p, q));
    }
  }
};

template <typename Taps>
struct WeightedRowsBody {
  Taps taps;

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    typename At::Values sums = At::all(0);
    taps(at.row, [&](int64_t row, float weight) {
      sums = each([weight](float sum, float x) { return sum + weight * x; }, sums,
                  at.load(0, row * taps.channels + at.column));
    });
    return sums;
  }
};

SOYBEAN_ELEMENTWISE(WeightedRowsBody<AdaptivePoolTaps>);
SOYBEAN_ELEMENTWISE(WeightedRowsBody<AdaptivePoolGradientTaps>);

}  // namespace soybean
