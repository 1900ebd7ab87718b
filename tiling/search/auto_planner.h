#pragma once

#include "tiling/search/planner.h"

namespace soybean {

/// The strategy `auto`. Throws InputError if no plan that it finds fits the limits.
Planned plan_automatically(const Workload& step, const PlanRequest& request);

}  // namespace soybean
