#pragma once

#include <vector>

#include "tiling/cost/footprint.h"
#include "tiling/plan/plan.h"

namespace soybean {

/// A device's memory as a sum over groups. The search prices memory by it, the report lists it by layer, and it stands
/// for the arena where a machine is too large to lower a plan for. The graph and the plan must outlive it.
///
/// A group counts the buffers that wait for its backward pass or outlast the step: inputs, parameters with their
/// optimizer state, gradients that are not applied at once, and the forward values that the backward pass reads. A
/// value that several groups read counts once, for the first.
class GroupMemory {
 public:
  /// The bytes that outlast a pass, and those that each pass under way has.
  struct Held {
    double lasting = 0;
    double of_pass = 0;
  };

  GroupMemory(const Graph& graph, const Plan& plan);

  /// What the busiest device holds for a group with this split and these cuts, which need not be the plan's.
  int64_t bytes(int group, const Split& split, const Cuts& cuts) const;
  /// The same for the group's split in the plan.
  Held held(int group) const;

  /// The sums for each stage of the plan, with `in_flight` passes under way. Every device is given the largest.
  Footprint footprint(int input_slots, int in_flight = 1) const;

 private:
  std::vector<Buffer> buffers(int group, const Split& split, const Cuts& cuts) const;

  const Graph& graph_;
  const Plan& plan_;
  /// For each value that the backward pass reads, the group that counts it; -1 for any other tensor.
  std::vector<int> keepers_;
};

}  // namespace soybean
