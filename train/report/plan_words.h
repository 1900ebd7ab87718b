#pragma once

// What the text and the page of a plan both say first.

#include <string>
#include <vector>

#include "train/report/plan_report.h"

namespace soybean {

/// "61,100,840 parameters, all trained, batch 256"
std::string model_in_words(const PlanReport& report);
/// A sentence with the step's time, and the tokens or samples in a second.
std::string speed_in_words(const PlanReport& report);
/// A sentence on what takes the most of a step; empty where the plan is not simulated.
std::string limit_in_words(const PlanReport& report);

/// Neighbours that have the same card and layers, with the most that any of them holds and does.
struct DeviceRow {
  /// "3" or "0-7"
  std::string numbers;
  DeviceReport most;
  /// Of the step, or negative where that is not known.
  double busy = 0;

  std::string memory_in_words() const;
  std::string busy_in_words() const;
};

std::vector<DeviceRow> device_rows(const PlanReport& report);

}  // namespace soybean
