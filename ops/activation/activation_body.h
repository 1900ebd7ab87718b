#pragma once

#include <cmath>

#include "engine/core/portable.h"
#include "engine/graph/kernel.h"

namespace soybean {

// Each function gives its slope from its own value, so that its input need not be kept. One whose slope jumps says how
// far an input is from such a corner.

struct Sigmoid {
  SOYBEAN_PORTABLE float value(float x) const { return 1 / (1 + expf(-x)); }
  SOYBEAN_PORTABLE float slope(float y) const { return y * (1 - y); }
};

struct Tanh {
  SOYBEAN_PORTABLE float value(float x) const { return tanhf(x); }
  SOYBEAN_PORTABLE float slope(float y) const { return 1 - y * y; }
};

struct Clip {
  float least = 0;
  float most = 0;

  // Written so that NaN stays NaN.
  SOYBEAN_PORTABLE float value(float x) const { return x < least ? least : x > most ? most : x; }
  SOYBEAN_PORTABLE float slope(float y) const { return y > least && y < most ? 1 : 0; }
  float to_corner(float x) const { return fminf(fabsf(x - least), fabsf(x - most)); }
};

struct LeakyRelu {
  /// From 0 to 1.
  float negative_slope = 0;

  SOYBEAN_PORTABLE float value(float x) const { return x < 0 ? negative_slope * x : x; }
  SOYBEAN_PORTABLE float slope(float y) const { return y > 0 ? 1 : negative_slope; }
  static float to_corner(float x) { return fabsf(x); }
};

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

}  // namespace soybean
