#pragma once

#include <cstdint>

#include "engine/core/box.h"

namespace soybean {

/// A sliding window along one dimension: output `p` reads inputs p * stride - padding + r * dilation, for r < size.
struct Window {
  int64_t size = 1;
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t dilation = 1;
  /// Keeps a last window that overhangs the padding, as PyTorch's `ceil_mode` does.
  bool ceil = false;
  /// How much more padding there is after the inputs than before them. It may be negative.
  int64_t overhang = 0;

  int64_t padding_after() const { return padding + overhang; }

  /// The distance from the first element read to just past the last.
  int64_t span() const { return (size - 1) * dilation + 1; }
  /// The first input that output `p` reads; negative inside the padding.
  int64_t start(int64_t p) const { return p * stride - padding; }

  /// How many outputs `inputs` elements give; 0 where the window does not fit.
  int64_t outputs(int64_t inputs) const {
    const int64_t room = padding + inputs + padding_after() - span() + (ceil ? stride - 1 : 0);
    if (room < 0) return 0;
    const int64_t count = room / stride + 1;
    return ceil && start(count - 1) >= inputs ? count - 1 : count;
  }

  /// The inputs that a tile of outputs holds: those it reads, and those that no output reads up to the next tile or
  /// the end. The tiles of a tensor then always cover it, and a lone tile is the whole of it.
  Range inputs_of(Range tile, int64_t inputs) const {
    if (tile.empty()) return {};
    const int64_t end = tile.end == outputs(inputs) ? inputs : start(tile.end - 1) + std::max(span(), stride);
    const Range held = intersect({start(tile.begin), end}, {0, inputs});
    return held.empty() ? Range{} : held;
  }

  auto operator<=>(const Window&) const = default;
};

}  // namespace soybean
