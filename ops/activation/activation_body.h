#pragma once

#include <cmath>

#include "ops/kernels/unary_body.h"

namespace soybean {

struct Sigmoid {
  SOYBEAN_PORTABLE float value(float x) const { return 1 / (1 + expf(-x)); }
  SOYBEAN_PORTABLE float slope(float y) const { return y * (1 - y); }
};

struct Tanh {
  SOYBEAN_PORTABLE float value(float x) const { return tanhf(x); }
  SOYBEAN_PORTABLE float slope(float y) const { return 1 - y * y; }
};

struct LeakyRelu {
  /// From 0 to 1.
  float negative_slope = 0;

  SOYBEAN_PORTABLE float value(float x) const { return x < 0 ? negative_slope * x : x; }
  SOYBEAN_PORTABLE float slope(float y) const { return y > 0 ? 1 : negative_slope; }
  static float to_corner(float x) { return fabsf(x); }
};

SOYBEAN_UNARY(Sigmoid);
SOYBEAN_UNARY(Tanh);

SOYBEAN_UNARY(LeakyRelu);

}  // namespace soybean
