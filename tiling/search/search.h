#pragma once

#include "tiling/cost/cost.h"

namespace soybean {

/// The paper's search: the best split at the first cut, then at the next given that, and so on. Its time is linear
/// in the number of cuts.
Plan search_recursively(const PlanCost& cost, const Cuts& cuts);

/// The best legal plan, over all cuts at once. Its time is exponential in the number of cuts.
Plan search_exactly(const PlanCost& cost, const Cuts& cuts);

/// Whether the groups and their edges are such that each search finds the best of what it looks at.
bool is_series_parallel(const PlanCost& cost);

/// About how many pairs of tiles `search_exactly` compares.
double exact_search_work(const PlanCost& cost, const Cuts& cuts);

/// Solves the cuts of `plan` again, each pair in turn, until nothing improves. Where a round of all pairs would compare
/// more than `most_work` pairs of tiles, it tries fewer.
Plan improve(const PlanCost& cost, Plan plan, double most_work = 1e8);

}  // namespace soybean
