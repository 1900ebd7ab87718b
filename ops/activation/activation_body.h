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

SOYBEAN_UNARY(Sigmoid);
SOYBEAN_UNARY(Tanh);
SOYBEAN_UNARY(Clip);
SOYBEAN_UNARY(LeakyRelu);

}  // namespace soybean
