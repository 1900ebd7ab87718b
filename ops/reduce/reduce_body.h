#pragma once

#include "engine/device/cuda/launch.h"

namespace soybean {

/// dy, a scalar -> dx
struct SpreadBody {
  float weight = 1;

  SOYBEAN_PORTABLE void operator()(int64_t i, const Operands& t) const { t.outputs[0][i] = weight * t.inputs[0][0]; }
};

SOYBEAN_LAUNCHABLE(SpreadBody);

}  // namespace soybean
