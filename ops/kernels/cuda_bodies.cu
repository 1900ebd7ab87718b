#include "engine/device/cuda/launch.cuh"

#include "ops/kernels/cuda_bodies.h"
