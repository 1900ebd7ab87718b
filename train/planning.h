#pragma once

#include <string>

#include "tiling/plan/topology.h"
#include "tiling/search/planner.h"
#include "train/devices.h"
#include "train/model_graphs.h"

namespace soybean {

/// A plan, and what it was made from.
struct Planning {
  /// The one that the settings name, or the one assumed for these devices.
  Topology topology;
  /// In the recipe's own micro-batches.
  Workload step;
  PlanRequest request;
  Planned planned;
  /// "auto", "data" and so on, or "saved".
  std::string name;

  /// Makes the plan that the settings ask for, or reads the one that they name. The graphs must outlive it, and not
  /// move. Throws InputError.
  Planning(const ModelGraphs& graphs, const Devices& devices, const PlanSettings& settings);

  const Plan& plan() const { return planned.plan; }
};

}  // namespace soybean
