#pragma once

// For programs that include it by this name.
#include "ops/concat/concat.h"
