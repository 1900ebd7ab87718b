#pragma once

#include "ops/kernels/unary_body.h"

namespace soybean {

struct Scaling {
  static constexpr bool kIsLinear = true;

  float factor = 1;

  SOYBEAN_PORTABLE float value(float x) const { return factor * x; }
};

SOYBEAN_ELEMENTWISE(UnaryBody<Scaling>);

}  // namespace soybean
