#pragma once

#include <algorithm>
#include <cmath>

#include "engine/device/cuda/launch.h"
#include "ops/lrn/lrn_tile.h"

namespace soybean {

/// The base of the power for channel `middle` of the pixel of x that starts at `pixel`.
template <typename At>
SOYBEAN_PORTABLE float lrn_base(const LrnTile& tile, const At& at, int64_t pixel, int64_t middle) {
  const int64_t end = std::min(middle + tile.reach + 1, tile.inputs);
  float squares = 0;
  for (int64_t d = std::max<int64_t>(middle - tile.reach, 0); d < end; ++d)
    squares += at.element(0, pixel + d) * at.element(0, pixel + d);
  return tile.k + tile.weight * squares;
}

/// x -> y
struct LrnBody {
  static constexpr bool kOneByOne = true;

  LrnTile tile;

  template <typename At>
  SOYBEAN_PORTABLE Pack<1> operator()(const At& at) const {
    const int64_t pixel = at.row * tile.inputs;
    const int64_t middle = at.column + tile.offset;
    return {at.element(0, pixel + middle) * powf(lrn_base(tile, at, pixel, middle), -tile.beta)};
  }
};

/// x, dy -> dx
struct LrnGradientBody {
  static constexpr bool kOneByOne = true;

  LrnTile tile;

  template <typename At>
  SOYBEAN_PORTABLE Pack<1> operator()(const At& at) const {
    const int64_t pixel = at.row * tile.inputs;
    const int64_t d = at.column;
    const int64_t end = std::min(d + tile.reach + 1, tile.offset + tile.outputs);
    float dx = 0;
    for (int64_t middle = std::max(d - tile.reach, tile.offset); middle < end; ++middle) {
      const float base = lrn_base(tile, at, pixel, middle);
      const float direct = at.element(1, at.row * tile.outputs + middle - tile.offset) * powf(base, -tile.beta);
      dx += (middle == d ? direct : 0) -
            2 * tile.beta * tile.weight * at.element(0, pixel + d) * at.element(0, pixel + middle) * direct / base;
    }
    return {dx};
  }
};

SOYBEAN_ELEMENTWISE(LrnBody);
SOYBEAN_ELEMENTWISE(LrnGradientBody);

}  // namespace soybean
