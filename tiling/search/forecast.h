#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "tiling/cost/footprint.h"
#include "tiling/cost/simulate.h"
#include "tiling/lower/lower.h"
#include "tiling/search/planner.h"

namespace soybean {

/// Predicts the time and memory of plans for one step and request. Its graphs and the request must outlive it.
///
/// It lowers a plan as a run would. For a large model it lowers just one device of each kind, and takes those that
/// have the same stage, shares and speed to be like it.
class Forecast {
 public:
  /// A plan that has been lowered once, for both predictions.
  class Trial {
   public:
    Trial(const Forecast& forecast, Plan plan, bool every_device = false);

    /// The plan or the request must have a machine. Ask for this first.
    Timeline timeline() const;
    Footprint footprint();
    bool has_every_device() const {
      return programs_.empty() || std::ranges::none_of(programs_[0].devices, &DeviceProgram::omitted);
    }

   private:
    friend class Forecast;

    const Forecast& forecast_;
    Plan plan_;
    Workload step_;
    /// For each device, the one that stands for it.
    std::vector<int> like_;
    /// Empty where they are estimated.
    std::vector<Program> programs_;
    std::vector<int> counts_;
  };

  Forecast(Workload step, const PlanRequest& request);

  /// Whether plans are lowered and simulated. Finding routes takes time quadratic in the devices, so for large machines
  /// the time is the search's additive estimate, with no overlap, and the memory is estimated too.
  bool simulates() const { return simulates_; }

  /// The step in the plan's micro-batches.
  Workload step_of(const Plan& plan) const {
    return plan.microbatches > 0 ? request_.in_parts(plan.microbatches) : step_;
  }
  Timeline timeline(const Plan& plan) const { return Trial(*this, plan).timeline(); }
  Footprint footprint(const Plan& plan) const { return Trial(*this, plan).footprint(); }
  /// With no device left to another. Where plans are simulated, these are the arenas of a run.
  Footprint whole_footprint(const Plan& plan) const { return Trial(*this, plan, true).footprint(); }
  /// What CPU workers' kernels take beside that; 0 where plans are not simulated.
  int64_t cpu_workspace(const Plan& plan) const;

 private:
  Workload step_;
  const PlanRequest& request_;
  bool simulates_;
  std::shared_ptr<RouteBook> routes_;
};

/// The device of a plan that comes nearest to its limit, or goes furthest past it.
struct Fit {
  int64_t needed = 0;
  int64_t limit = 1;
  /// Whether all would fit if their passes took no memory at all.
  bool state_fits = true;

  bool fits() const { return needed <= limit; }
  double load() const { return static_cast<double>(needed) / static_cast<double>(limit); }
};

Fit fit_of(const Plan& plan, const Footprint& footprint, const PlanRequest& request, int64_t workspace);

/// As in "fc.weight holds 1.0 MiB, ...".
std::string largest_tensors(const Footprint& footprint);

/// How many times as long a step takes for filling and draining the plan's stages.
double pipeline_stretch(int stages, int64_t microbatches);

}  // namespace soybean
