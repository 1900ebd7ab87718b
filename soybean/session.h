#pragma once

// A model with any inputs and losses, on any devices and ranks: train/session.h, models/builder.h and every op.
// docs/library.md says what in it stays compatible.

#include "data/safetensors.h"
#include "ops/ops.h"
#include "soybean/soybean.h"
#include "train/session.h"
