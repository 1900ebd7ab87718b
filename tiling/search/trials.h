#pragma once

#include <cmath>
#include <optional>

#include "tiling/search/device_sets.h"
#include "tiling/search/shortlist.h"

namespace soybean {

/// Overlap can make a plan this many times as fast as its estimate.
inline constexpr double kEstimateSlack = 1.15;
/// The share of the parameters' transfers that is taken to be exposed, where only one guess is tried.
inline constexpr double kUsualExposure = 0.5;

/// What the parts of the strategy `auto` share: the step, the request, and the plans that have been tried. The first
/// two must outlive it.
struct Trials {
  const Workload& step;
  const PlanRequest& request;
  DeviceSets device_sets{step, request};
  Shortlist list{step, request};

  bool wants_time() const { return request.objective == Objective::Time; }
  bool is_small(const Plan& skeleton) const { return list.forecaster().is_small(skeleton.devices_used()); }
  /// Whether one forecast takes about a second.
  bool is_huge(const Plan& skeleton) const;
  bool nothing_fits() const { return std::isinf(list.best_cost()); }
  bool is_worth_shrinking(const Shortlist::Verdict& verdict) const {
    return verdict.is_too_large() && verdict.cost < list.best_cost();
  }
  /// Whether a plan with this estimate might beat the best.
  bool is_near_best(double estimate) const { return estimate < kEstimateSlack * list.best_cost(); }

  Workload step_of(const Plan& skeleton) const { return list.forecaster().step_of(skeleton); }
  bool overlaps(const Plan& skeleton) const {
    return wants_time() && skeleton.machine->overlap && list.forecaster().simulates();
  }
  CostWeights usual_weights(const Plan& skeleton) const { return {overlaps(skeleton) ? kUsualExposure : 1, 0}; }
  int64_t most_microbatches() const;

  Plan in_parts(Plan skeleton, int64_t microbatches) const;
  Plan with_shards(Plan skeleton) const;
  /// The plan with recomputation, if by its verdict only its passes are too large, and it might still win.
  std::optional<Plan> recomputing(Plan plan, const Shortlist::Verdict& verdict) const;
  /// Considers a plan, and then any that `recomputing` gives. Returns the first's verdict.
  Shortlist::Verdict consider_recomputing(const Plan& plan);
};

}  // namespace soybean
