#pragma once

#include <string>

#include "train/report/plan_report.h"

namespace soybean {

/// The speed, and tables of the devices, the layers and the baselines. The layers' is shortened unless it is to be
/// `in_full`.
std::string plan_as_text(const PlanReport& report, bool in_full = false);

/// One object, on one line.
std::string plan_as_json(const PlanReport& report);

}  // namespace soybean
