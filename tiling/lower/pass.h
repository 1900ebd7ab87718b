#pragma once

#include <memory>
#include <set>
#include <vector>

#include "tiling/lower/lower.h"

namespace soybean {

/// The fused instructions of one pass, under a plan for its own graph, with no waits yet. The arguments are `sketch`'s.
Program lower_pass(const Graph& graph, const Plan& plan, const ParameterLayouts& parameters, const std::set<int>& keep,
                   bool only_updates, const std::vector<int>& wanted, const std::shared_ptr<RouteBook>& routes);

}  // namespace soybean
