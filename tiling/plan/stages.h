#pragma once

#include <set>
#include <vector>

#include "tiling/plan/plan.h"

namespace soybean {

/// How long one device takes over the whole of a group in one pass, leaving out its parameters' updates.
double group_seconds(const Graph& graph, int group, const Processor& processor);

enum class Balance { Time, Staggered, Parameters };

/// Makes stages of the sides of the plan's first `stage_cuts` cuts, which are the slowest. Each stage gets a run of the
/// forward groups. By Time, the runs end where the stages' times, transfers included, are most nearly equal. Staggered
/// gives each stage less than the one before, since it starts later and must end sooner; that pays if the earlier ones
/// may run well ahead. By Parameters, they end where the stages' parameters best follow the shares of state. Groups in
/// `spread` keep their splits, and so span all stages. Every stage gets some work, if there are groups enough. Each
/// one's capacity is multiplied by any entry of `weights`.
void place_stages(const Graph& graph, size_t stage_cuts, const std::set<int>& spread, Plan& plan,
                  Balance by = Balance::Time, const std::vector<double>& weights = {});

/// The groups that may be better split among all stages than given to one: those that read a tied parameter, and a
/// large last product with all after it. That product is large if it has over half of a stage's FLOPs. A language
/// model's table can thus be split by vocabulary while its blocks are staged.
std::set<int> spreadable_groups(const Graph& graph, int stages);

}  // namespace soybean
