#pragma once

// The engine's GPU kernels. Include this once in a program, after a definition of `launch`.

#include "engine/device/cuda/box_op_body.h"
#include "engine/device/cuda/launch.h"

namespace soybean {

SOYBEAN_LAUNCHABLE(BoxOpBody);

}  // namespace soybean
