#pragma once

#include <string>
#include <vector>

#include "engine/graph/graph.h"
#include "engine/program/program.h"
#include "tiling/plan/plan.h"

namespace soybean {

/// The memory of a plan's devices.
struct Footprint {
  /// The largest arena. Kernels' workspace depends on the libraries, and comes on top.
  int64_t bytes = 0;
  /// That device's largest buffers, the largest first.
  std::vector<Buffer> largest;
  /// For each device that the plan uses, its arena, and how much of that outlasts a pass; 0 for one that was omitted.
  std::vector<int64_t> per_device;
  std::vector<int64_t> lasting;
  /// Whether some devices were only taken to be like others.
  bool is_partial = false;
};

/// For programs that share an arena, and have their memory planned.
Footprint measure_footprint(std::span<const Program> programs, int input_slots);

/// The most workspace that the CPU kernels of any device of these programs take together, on `threads` threads.
int64_t cpu_workspace_bytes(std::span<const Program> programs, int threads);

/// For plans too large to lower quickly. It plans the memory of each device that has the most of some group, with each
/// conversion taken as one copy and with `in_flight` passes under way, and gives every device the largest.
Footprint estimate_footprint(const Graph& graph, const Plan& plan, int input_slots, int in_flight = 1);

/// What its busiest device holds for a group until its gradients are done: parameters with their gradients and
/// optimizer state, and the tiles of its forward op that those gradients read. Only the split and the cuts
/// are not the plan's.
int64_t group_bytes(const Graph& graph, const Plan& plan, int group, const Split& split, const Cuts& cuts);

}  // namespace soybean
