#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "tiling/cost/footprint.h"
#include "tiling/cost/simulate.h"
#include "tiling/lower/lower.h"
#include "tiling/search/planner.h"

namespace soybean {

struct Fit;

/// Predicts the time and memory of plans for one step and request. Its graphs and the request must outlive it.
///
/// It lowers a plan as a run would. Once groups times devices pass 3,000, it lowers just one device of each kind, and
/// takes those that have the same stage, shares and speed to be like it. Of a long pipeline it lowers only enough
/// passes to show the steady state.
class Forecaster {
 public:
  Forecaster(Workload step, const PlanRequest& request);

  /// Whether plans are lowered and simulated. Finding routes takes time quadratic in the devices, so beyond 128 of
  /// them the time is the search's sum over groups, with no overlap, the memory is GroupMemory's, and no stages are
  /// tried.
  bool simulates() const { return simulates_; }

  /// Whether a dozen more searches or forecasts for so many devices take no time to speak of.
  bool is_small(int devices) const;
  /// The step in the plan's micro-batches.
  Workload step_of(const Plan& plan) const {
    return plan.microbatches > 0 ? request_.in_parts(plan.microbatches) : step_;
  }
  /// For a time, the plan or the request must have a machine.
  Timeline timeline(const Plan& plan) const;
  Footprint footprint(const Plan& plan) const;
  /// Both, from one lowering; or else the one among `known` that is the plan's.
  Forecast of(const Plan& plan, std::span<const Forecast> known = {}) const;
  /// For a large model, an estimate that shows the plan to be far too large, or far slower than `seconds`; or else
  /// nothing. It takes a fraction of a forecast's time.
  std::optional<Forecast> rule_out(const Plan& plan, double seconds) const;
  /// With no device left to another, and with the request's last step. Where plans are simulated, these are the arenas
  /// of a run.
  Footprint whole_footprint(const Plan& plan) const;
  /// Gives a forecast that whole footprint, unless it has it or the plan is huge and only to be shown.
  void complete(Forecast& forecast) const;
  /// With the workspace, if the limits cover that.
  Fit fit(const Forecast& forecast) const;
  /// What our own kernels take beside that; 0 where plans are not simulated.
  int64_t workspace(const Plan& plan, const Footprint& footprint) const;

 private:
  class Trial;

  Workload step_;
  const PlanRequest& request_;
  bool simulates_;
  std::shared_ptr<RouteBook> routes_;
};

/// The device of a plan that comes nearest to its limit, or goes furthest past it.
struct Fit {
  int64_t needed = 0;
  int64_t limit = 1;
  int device = 0;
  /// Whether all would fit if their passes took no memory at all.
  bool state_fits = true;
  /// The part of what is needed that is outside the arena.
  int64_t workspace = 0;

  bool fits() const { return needed <= limit; }
  std::string need_in_words() const;
  /// Sentences on what would make it fit.
  std::string advice() const;
  double load() const { return static_cast<double>(needed) / static_cast<double>(limit); }
};

Fit fit_of(const Plan& plan, const Footprint& footprint, const PlanRequest& request, int64_t workspace);

/// As in "fc.weight holds 1.0 MiB, ...".
std::string largest_tensors(const Footprint& footprint);

/// How many times as long a step takes for filling and draining the plan's stages.
double pipeline_stretch(int stages, int64_t microbatches);

}  // namespace soybean
