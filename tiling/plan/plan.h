#pragma once

#include <vector>

#include "engine/graph/graph.h"
#include "tiling/plan/split.h"

namespace soybean {

/// How each group of a training graph is split at each cut. The search and every baseline return one.
struct Plan {
  Cuts cuts;
  /// One per group, in the graph's order. A parameter's group has the split of the group that it follows.
  std::vector<Split> splits;
  /// It comes from the machine, and is not saved with the plan.
  Alike alike = {};

  int devices() const { return device_count(cuts); }
  bool operator==(const Plan&) const = default;
};

/// The same plan for another graph of the same model, such as one for a shorter batch or for evaluation. A group
/// of `to` with no namesake in `from` that it can follow is split by batch.
Plan carry_over(const Plan& plan, const Graph& from, const Graph& to);

}  // namespace soybean
