// The ops' GPU kernels.
#define SOYBEAN_COMPILES_LAUNCHES
#include "engine/device/cuda/launch.cuh"
// The build writes this list of every ops/*/*_body.h.
#include "ops/bodies.h"
