#pragma once

#include <filesystem>
#include <string>

#include "tiling/plan/workload.h"

namespace soybean {

inline constexpr int kPlanFormatVersion = 1;

/// A plan as JSON, with the extents of every group's indices, by which a later run knows that it fits. Replicated
/// groups have no choice, and are left out.
std::string format_plan(const Workload& step, const Plan& plan, const std::string& model);

/// Throws InputError unless `path` is a new file in an existing folder, or holds a plan.
void check_can_save_plan(const std::filesystem::path& path);

/// Throws InputError, naming the difference, if the plan was made for another model or batch.
Plan read_plan(const std::filesystem::path& path, const Workload& step);

}  // namespace soybean
