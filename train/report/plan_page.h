#pragma once

#include <string>

#include "train/report/plan_report.h"

namespace soybean {

/// One HTML page, with no scripts and nothing to fetch, that draws a plan. Names from the model file stay text.
std::string plan_page(const PlanReport& report, const Graph& graph);

}  // namespace soybean
