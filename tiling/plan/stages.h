#pragma once

#include <set>
#include <vector>

#include "tiling/plan/plan.h"

namespace soybean {

/// How long one device takes over the whole of a group in one pass, leaving out its parameters' updates.
double group_seconds(const Graph& graph, int group, const Processor& processor);

enum class Balance { Time, Parameters };

/// Makes stages of the sides of the plan's first `stage_cuts` cuts. Each gets a run of the forward groups, such that
/// their work and transfers take about as long on each, or else that their parameters are in the shares of state.
/// Groups in `spread` keep their splits, and so span all stages.
void place_stages(const Graph& graph, size_t stage_cuts, const std::set<int>& spread, Plan& plan,
                  Balance by = Balance::Time);

/// The groups that are better split among all stages than given to one: those that read a tied parameter, and a last
/// product that is large, with all after it.
std::set<int> spreadable_groups(const Graph& graph, int stages);

}  // namespace soybean
