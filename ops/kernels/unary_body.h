#pragma once

#include "engine/device/cuda/launch.h"

namespace soybean {

// A function is a small struct that works on the host or a GPU. It gives its slope from its own value, so that its
// input need not be kept. One whose slope jumps also says how far an input is from such a corner:
//
//     SOYBEAN_PORTABLE float value(float x) const;
//     SOYBEAN_PORTABLE float slope(float y) const;
//     float to_corner(float x) const;    // optional
//
// Where the value does not tell the slope, it has `static constexpr bool kSlopeOfInput = true`, and `slope` takes x.
// One with `kIsLinear` is its own gradient, and has no `slope`.

/// x -> y
template <typename Function>
struct UnaryBody {
  static constexpr bool kFlat = true;

  Function function;

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    return each([&](float x) { return function.value(x); }, at.load(0));
  }
};

/// dy, y -> dx
template <typename Function>
struct UnaryGradientBody {
  static constexpr bool kFlat = true;

  Function function;

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    return each([&](float dy, float y) { return dy * function.slope(y); }, at.load(0), at.load(1));
  }
};

}  // namespace soybean

/// Declares both bodies of a function launchable.
#define SOYBEAN_UNARY(Function)             \
  SOYBEAN_ELEMENTWISE(UnaryBody<Function>); \
  SOYBEAN_ELEMENTWISE(UnaryGradientBody<Function>)
