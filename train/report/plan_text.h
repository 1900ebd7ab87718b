#pragma once

#include <string>

#include "train/report/plan_report.h"

namespace soybean {

/// A table of the layers and one of the baselines, with their notes.
std::string plan_as_text(const PlanReport& report, const Graph& graph);
/// One object, on one line.
std::string plan_as_json(const PlanReport& report, const Graph& graph);

}  // namespace soybean
