#pragma once

#include <array>

#include "engine/core/portable.h"
#include "engine/graph/window.h"

namespace soybean {

/// The windows of a 2D op, for height and width.
using Windows = std::array<Window, 2>;

/// One dimension of a windowed op on one tile, counted from the tile's own start: output `p` reads the inputs
/// p * stride - lead + r * dilation. Those outside [0, inputs) are padding, since a tile holds its halo.
struct Sliding {
  int64_t inputs = 0;
  int64_t outputs = 0;
  int64_t size = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t lead = 0;

  Sliding() = default;
  Sliding(const Window& window, Range input, Range output)
      : inputs(input.size()),
        outputs(output.size()),
        size(window.size),
        stride(window.stride),
        dilation(window.dilation),
        lead(input.begin - window.start(output.begin)) {}

  SOYBEAN_PORTABLE int64_t input(int64_t p, int64_t r) const { return p * stride - lead + r * dilation; }
  SOYBEAN_PORTABLE bool holds(int64_t h) const { return h >= 0 && h < inputs; }
  /// The padding after the inputs that the last output reads.
  int64_t trail() const { return std::max<int64_t>(input(outputs - 1, size - 1) + 1 - inputs, 0); }
};

}  // namespace soybean
