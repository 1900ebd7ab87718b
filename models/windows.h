#pragma once

#include <array>

#include "ops/kernels/sliding.h"

namespace soybean {

/// The largest window, stride or border that a file may ask for.
inline constexpr double kMostSize = 4096;

using Pair = std::array<int64_t, 2>;
/// Top, left, bottom and right.
using Sides = std::array<int64_t, 4>;

inline Windows make_windows(Pair kernel, Pair stride, Sides padding = {}, Pair dilation = {1, 1}, bool ceil = false) {
  return {Window{kernel[0], stride[0], padding[0], dilation[0], ceil, padding[2] - padding[0]},
          Window{kernel[1], stride[1], padding[1], dilation[1], ceil, padding[3] - padding[1]}};
}

}  // namespace soybean
