#pragma once

#include <cmath>

#include "engine/device/cuda/launch.h"
#include "ops/lrn/lrn_tile.h"

namespace soybean {

/// The base of the power for channel `middle` of one pixel of x.
SOYBEAN_PORTABLE inline float lrn_base(const LrnTile& tile, const float* x, int64_t middle) {
  const int64_t end = std::min(middle + tile.reach + 1, tile.inputs);
  float squares = 0;
  for (int64_t d = std::max<int64_t>(middle - tile.reach, 0); d < end; ++d) squares += x[d] * x[d];
  return tile.k + tile.weight * squares;
}

/// x -> y
struct LrnBody {
  LrnTile tile;

  SOYBEAN_PORTABLE void operator()(int64_t i, const Operands& t) const {
    const float* x = t.inputs[0] + i / tile.outputs * tile.inputs;
    const int64_t middle = i % tile.outputs + tile.offset;
    t.outputs[0][i] = x[middle] * powf(lrn_base(tile, x, middle), -tile.beta);
  }
};

/// x, dy -> dx
struct LrnGradientBody {
  LrnTile tile;

  SOYBEAN_PORTABLE void operator()(int64_t i, const Operands& t) const {
    const float* x = t.inputs[0] + i / tile.inputs * tile.inputs;
    const float* dy = t.inputs[1] + i / tile.inputs * tile.outputs;
    const int64_t d = i % tile.inputs;
    const int64_t end = std::min(d + tile.reach + 1, tile.offset + tile.outputs);
    float dx = 0;
    for (int64_t middle = std::max(d - tile.reach, tile.offset); middle < end; ++middle) {
      const float base = lrn_base(tile, x, middle);
      const float direct = dy[middle - tile.offset] * powf(base, -tile.beta);
      dx += (middle == d ? direct : 0) - 2 * tile.beta * tile.weight * x[d] * x[middle] * direct / base;
    }
    t.outputs[0][i] = dx;
  }
};

SOYBEAN_LAUNCHABLE(LrnBody);
SOYBEAN_LAUNCHABLE(LrnGradientBody);

}  // namespace soybean
