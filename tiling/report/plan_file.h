#pragma once

#include <filesystem>
#include <string>

#include "tiling/plan/workload.h"

namespace soybean {

/// A plan that has only splits is still written as version 1.
inline constexpr int kPlanFormatVersion = 2;

/// A plan as JSON, with the extents of every group's indices, by which a later run knows that it fits. Replicated
/// groups have no choice, and are left out. The step is in the plan's micro-batches.
std::string format_plan(const Workload& step, const Plan& plan, const std::string& model);

/// Throws InputError unless `path` is a new file in an existing folder, or holds a plan.
void check_can_save_plan(const std::filesystem::path& path);

/// Throws InputError, naming the difference, if the plan was made for another model or batch.
/// A plan that adds micro-batches needs `in_parts`.
Plan read_plan(const std::filesystem::path& path, const Workload& step, const StepInParts& in_parts = {});

}  // namespace soybean
