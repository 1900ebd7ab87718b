// The engine's GPU kernels.
#define SOYBEAN_COMPILES_LAUNCHES
#include "engine/device/cuda/launch.cuh"
// The launchers are defined first.
#include "engine/device/cuda/box_op_body.h"
#include "engine/device/cuda/pixels_body.h"
#include "engine/device/cuda/proof_body.h"
