#pragma once

#include <vector>

#include "engine/program/program.h"
#include "tiling/plan/plan.h"

namespace soybean {

/// The most micro-batches that a device has under way at once: one for each stage, and one more if some groups span the
/// stages, unless the plan asks for more.
int passes_in_flight(const Plan& plan);

/// Makes one program of a step's passes, whose waits must be set. They share their parameters and accumulators.
///
/// It plays the passes on the plan's machine, and starts a new one only while fewer than `passes_in_flight` are under
/// way. Whenever a device is free it takes the oldest pass that is ready, but puts last those that have nothing more to
/// send. With one under way for each stage, the forward passes that 1F1B would have run by then come first. Transfers
/// come in one order on all devices, so none can wait for ever.
Program interleave(const std::vector<const Program*>& passes, const Plan& plan);

}  // namespace soybean
