#pragma once

#include <string>

#include "tiling/plan/topology.h"
#include "tiling/search/planner.h"
#include "train/devices.h"
#include "train/found_topology.h"
#include "train/model_graphs.h"

namespace soybean {

/// The one that the settings name, or else what can be found out. All ranks call it at once. Throws InputError.
FoundTopology choose_topology(const PlanSettings& settings, const Devices& devices);

/// A plan, and what it was made from.
struct Planning {
  /// The one that the settings name, or else that of the devices; and whether any of it is only assumed.
  Topology topology;
  bool is_assumed = false;
  /// In the recipe's own micro-batches.
  Workload step;
  PlanRequest request;
  Planned planned;
  /// "auto", "data" and so on, or "saved".
  std::string name;

  /// Makes the plan that the settings ask for, or reads the one that they name. The graphs must outlive it, and not
  /// move. Throws InputError.
  Planning(const ModelGraphs& graphs, const Devices& devices, const PlanSettings& settings, const FoundTopology& found);

  const Plan& plan() const { return planned.plan; }
};

}  // namespace soybean
