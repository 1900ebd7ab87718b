#include "tiling/search/trials.h"

#include <algorithm>

#include "tiling/plan/keeping.h"

namespace soybean {
namespace {

/// In groups times devices.
constexpr int64_t kLeastHugeWork = 50'000;
/// Recomputing all takes about a third longer, and a part of that may be given back.
constexpr double kLeastRecomputingStretch = 1.18;

}  // namespace

bool Trials::is_huge(const Plan& skeleton) const {
  return std::ssize(step.graph->groups()) * skeleton.devices_used() > kLeastHugeWork;
}

int64_t Trials::most_microbatches() const {
  return request.in_parts ? std::min<int64_t>(step.batch(), 1 << 16) : step.microbatches();
}

Plan Trials::in_parts(Plan skeleton, int64_t microbatches) const {
  skeleton.microbatches = microbatches > step.microbatches() ? microbatches : 0;
  return skeleton;
}

Plan Trials::with_shards(Plan skeleton) const {
  skeleton.sharded = shardable_groups(*step_of(skeleton).graph);
  return skeleton;
}

std::optional<Plan> Trials::recomputing(Plan plan, const Shortlist::Verdict& verdict) const {
  if (!is_worth_shrinking(verdict) || !verdict.fit.state_fits) return std::nullopt;
  if (!is_small(plan) && wants_time() && verdict.cost * kLeastRecomputingStretch >= list.best_cost())
    return std::nullopt;
  plan.recomputed = recomputable_groups(*step_of(plan).graph, plan);
  return plan;
}

Shortlist::Verdict Trials::consider_recomputing(const Plan& plan) {
  const Shortlist::Verdict verdict = list.consider(plan);
  if (const std::optional<Plan> leaner = recomputing(plan, verdict)) list.consider(*leaner);
  return verdict;
}

}  // namespace soybean
