#pragma once

#include <string>
#include <vector>

#include "engine/graph/graph.h"
#include "engine/program/program.h"
#include "tiling/plan/plan.h"

namespace soybean {

/// The memory of a plan's fullest device.
struct Footprint {
  /// Its arena. Kernels' workspace depends on the libraries, and comes on top.
  int64_t bytes = 0;
  /// Its largest buffers, the largest first.
  std::vector<Buffer> largest;
};

/// For programs that share an arena, and have their memory planned.
Footprint measure_footprint(std::span<const Program> programs, int input_slots);

/// For plans too large to lower quickly: plans the memory of the first device, which has the largest share of every
/// index, with each conversion taken as one copy.
Footprint estimate_footprint(const Graph& graph, const Plan& plan, int input_slots);

/// What the first device holds for a group until its gradients are done: parameters with their gradients and
/// optimizer state, and the tiles of its forward op that those gradients read.
int64_t group_bytes(const Graph& graph, int group, const Split& split, const Cuts& cuts);

}  // namespace soybean
