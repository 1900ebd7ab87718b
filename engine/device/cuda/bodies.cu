// The engine's GPU kernels.
#define SOYBEAN_COMPILES_LAUNCHES
#include "engine/device/cuda/launch.cuh"
// The definition of `launch` comes first.
#include "engine/device/cuda/box_op_body.h"
