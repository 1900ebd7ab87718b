#pragma once

// For programs that include it by this name.
#include "ops/kernels/sliding.h"
