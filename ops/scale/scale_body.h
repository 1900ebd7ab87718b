#pragma once

#include "ops/kernels/unary_body.h"

namespace soybean {

struct Scaling {
  float factor = 1;

  SOYBEAN_PORTABLE float value(float x) const { return factor * x; }
  SOYBEAN_PORTABLE float slope(float /*y*/) const { return factor; }
};

SOYBEAN_UNARY(Scaling);

}  // namespace soybean
