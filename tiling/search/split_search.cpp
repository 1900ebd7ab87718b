#include "tiling/search/split_search.h"

#include <algorithm>
#include <utility>

#include "engine/core/error.h"
#include "tiling/search/search.h"

namespace soybean {
namespace {

/// The work of exact searches, in pairs of tiles: about a second, and about a minute with up to a gigabyte of tables.
constexpr double kQuickExactWork = 1e8;
constexpr double kMostExactWork = 8e9;
constexpr size_t kMostQuickEdges = 4000;

}  // namespace

SplitSearch::SplitSearch(const Workload& step, const PlanRequest& request, const Plan& skeleton, bool thorough)
    : skeleton_(skeleton),
      cost_(step, skeleton, request.objective == Objective::Time ? skeleton.machine : std::nullopt, request.pins),
      most_work_(kQuickExactWork / (thorough ? 1 : 30)),
      improves_(request.search == Search::Auto) {
  const double work = exact_search_work(cost_, skeleton.cuts);
  if (request.search == Search::Exact && work > kMostExactWork) {
    throw InputError("an exact search of this model on {} devices would take too long; use --search auto",
                     skeleton.devices_used());
  }
  exact_ = skeleton.cuts.size() <= 1 || request.search == Search::Exact || (improves_ && work <= most_work_);
}

Plan SplitSearch::run(CostWeights weights) {
  cost_.set_weights(weights);
  Plan found = exact_ ? search_exactly(cost_, skeleton_.cuts) : search_recursively(cost_, skeleton_.cuts);
  if (!exact_ && improves_) found = improve(cost_, std::move(found), most_work_);
  Plan plan = skeleton_;
  plan.splits = std::move(found.splits);
  return plan;
}

double SplitSearch::estimate(const Plan& plan, double stretch) const {
  const std::vector<double> costs = cost_.by_group(plan);
  double total = 0;
  for (size_t group = 0; group < costs.size(); ++group)
    total += costs[group] * (std::ranges::any_of(plan.splits[group], is_placed) ? stretch : 1);
  return total;
}

bool SplitSearch::is_optimal() const { return exact_ && is_series_parallel(cost_); }

bool SplitSearch::is_quick() const { return cost_.edges().size() <= kMostQuickEdges; }

}  // namespace soybean
