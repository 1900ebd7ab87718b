#pragma once

#include "engine/device/cuda/launch.h"

namespace soybean {

// A function is a small struct that works on the host or a GPU. It gives its slope from its own value, so that its
// input need not be kept. One whose slope jumps also says how far an input is from such a corner:
//
//     SOYBEAN_PORTABLE float value(float x) const;
//     SOYBEAN_PORTABLE float slope(float y) const;
//     float to_corner(float x) const;    // optional

/// x -> y
template <typename Function>
struct UnaryBody {
  Function function;

  SOYBEAN_PORTABLE void operator()(int64_t i, const Operands& t) const {
    t.outputs[0][i] = function.value(t.inputs[0][i]);
  }
};

/// dy, y -> dx
template <typename Function>
struct UnaryGradientBody {
  Function function;

  SOYBEAN_PORTABLE void operator()(int64_t i, const Operands& t) const {
    t.outputs[0][i] = t.inputs[0][i] * function.slope(t.inputs[1][i]);
  }
};

/// Declares both bodies of a function launchable.
#define SOYBEAN_UNARY(Function)            \
  SOYBEAN_LAUNCHABLE(UnaryBody<Function>); \
  SOYBEAN_LAUNCHABLE(UnaryGradientBody<Function>)

}  // namespace soybean
