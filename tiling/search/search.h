#pragma once

#include "tiling/cost/cost.h"

namespace soybean {

/// The paper's search: the best split at the first cut, then at the next given that, and so on. Its time is linear in
/// the number of cuts. On the tests' small random chains it sends at most 1.25 times the bytes of the best plan, and
/// 1.2 times after `improve`; those are measurements, not guarantees.
Plan search_recursively(const PlanCost& cost, const Cuts& cuts);

/// The best legal plan, over all cuts at once. Its time is exponential in the number of cuts.
Plan search_exactly(const PlanCost& cost, const Cuts& cuts);

/// Whether the groups and their edges are series-parallel, as a ResNet's are. Each search then finds the best of what
/// it looks at, in time linear in the depth.
///
/// In any other graph, elimination.h must hold some groups at a fixed split. A search tries every choice for those if
/// that takes no more than a few hundredths of a second, and so still finds the best. Otherwise it makes six tries,
/// each holding other groups as the try before left them. Its time stays bounded, but it may miss the best plan.
bool is_series_parallel(const PlanCost& cost);

/// About how many pairs of tiles `search_exactly` compares.
double exact_search_work(const PlanCost& cost, const Cuts& cuts);

/// Solves the cuts of `plan` again, each pair in turn, until nothing improves. Where a round of all pairs would compare
/// more than `most_work` pairs of tiles, it tries only neighbouring cuts, or else single ones. It stops at about twice
/// that work.
Plan improve(const PlanCost& cost, Plan plan, double most_work = 1e8);

}  // namespace soybean
