#pragma once

#include "tiling/cost/footprint.h"
#include "tiling/cost/simulate.h"
#include "tiling/search/planner.h"

namespace soybean {

/// Predicts the time and memory of plans for one step and request. Its graphs and the request must outlive it.
class Forecast {
 public:
  Forecast(Workload step, const PlanRequest& request);

  /// Whether plans are lowered and simulated. Lowering takes time quadratic in the devices, so for large machines
  /// the time is the search's additive estimate, with no overlap, and the memory is estimated too.
  bool simulates() const { return simulates_; }

  /// The request must have a machine.
  Timeline timeline(const Plan& plan) const;
  Footprint footprint(const Plan& plan) const;

 private:
  Workload step_;
  const PlanRequest& request_;
  bool simulates_;
};

}  // namespace soybean
