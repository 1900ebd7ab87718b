#pragma once

#include "tiling/search/planner.h"

namespace soybean {

/// Finds the splits for one skeleton, by an additive estimate and in the way that a request asks for. The step's graphs
/// must outlive it.
///
/// Search::Auto is exact if that should take about a second, and otherwise recursive and then improved (search.h).
/// Search::Exact is refused if it would take over about a minute. These thresholds are counts of work and not times, so
/// a slow computer chooses the same search as a fast one.
class SplitSearch {
 public:
  /// A search that is not `thorough` gets a thirtieth of the time. Throws InputError if an exact one would take too
  /// long.
  SplitSearch(const Workload& step, const PlanRequest& request, const Plan& skeleton, bool thorough);

  Plan run(CostWeights weights);
  /// The plan's additive cost under the latest weights. Groups that span the stages do not wait for those to fill, so
  /// only the others take `stretch` times as long.
  double estimate(const Plan& plan, double stretch = 1) const;

  /// Whether the search is exact and the graph series-parallel. Its plan is then the best for the additive cost, given
  /// the skeleton and the pins. Under bytes that cost is the objective itself; under time it is only an estimate, and
  /// another plan may simulate faster.
  bool is_optimal() const;
  /// Whether the search is quick enough to run several times.
  bool is_quick() const;

 private:
  Plan skeleton_;
  PlanCost cost_;
  double most_work_;
  bool exact_ = false;
  bool improves_;
};

}  // namespace soybean
