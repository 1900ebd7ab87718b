#pragma once

#include <set>

#include "engine/graph/graph.h"
#include "engine/program/program.h"
#include "tiling/plan/plan.h"

namespace soybean {

/// Turns a graph and a plan for it into each device's kernels and transfers, with a static memory plan. One device
/// takes the same path as any other number. It allocates no tensors.
///
/// The values in `keep` stay readable after a step.
Program lower(const Graph& graph, const Plan& plan, const std::set<int>& keep = {});

/// The same instructions and waits without the memory plan, which takes longer: enough to simulate, not to run.
Program lower_for_timing(const Graph& graph, const Plan& plan);

}  // namespace soybean
