#include "engine/device/cuda/launch.cuh"

#include "engine/device/cuda/bodies.h"
