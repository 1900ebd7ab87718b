#include "tiling/search/stage_room.h"

#include <algorithm>
#include <span>

#include "tiling/cost/group_memory.h"
#include "tiling/lower/interleave.h"

namespace soybean {

StageRoom::StageRoom(const Workload& step, const PlanRequest& request, const Staging& staging, const Forecast& forecast,
                     int64_t kept_back)
    : devices_(forecast.plan.stages()) {
  const Plan& plan = forecast.plan;
  const GroupMemory memory(*step.graph, plan);
  const StageNumbers numbers(plan);
  std::vector<GroupMemory::Held> sums(devices_.size());
  std::vector<double> fixed(devices_.size());
  for (int group = 0; group < std::ssize(plan.splits); ++group) {
    GroupMemory::Held own = memory.held(group);
    if (const int stage = numbers.of_group(group); stage >= 0 && !staging.with_last.contains(group)) {
      sums[stage] = {sums[stage].lasting + own.lasting, sums[stage].of_pass + own.of_pass};
    } else {
      for (double& bytes : std::span(fixed).subspan(std::max(stage, 0))) bytes += own.lasting;
      own = {};
    }
    lasting_.push_back(lasting_.back() + own.lasting);
    of_pass_.push_back(of_pass_.back() + own.of_pass);
  }
  for (int device = 0; device < plan.devices_used(); ++device) {
    const int stage = numbers.of_device(device);
    const auto limit = static_cast<double>(request.limit_of(plan.device_id(device)) - kept_back);
    if (forecast.is_estimate) {
      // It tells nothing of single devices.
      const int passes = std::min(passes_in_flight(plan) - stage, step.microbatches());
      devices_[stage].push_back({limit - fixed[stage], static_cast<double>(passes)});
      continue;
    }
    const auto lasting = static_cast<double>(forecast.footprint.lasting[device]);
    const double of_passes = static_cast<double>(forecast.footprint.per_device[device]) - lasting;
    // The few groups of a short stage say little of what more would take.
    const double passes = std::min<double>(of_passes / std::max(sums[stage].of_pass, 1.0), passes_in_flight(plan) + 1);
    const double others = lasting - sums[stage].lasting + of_passes - passes * sums[stage].of_pass;
    devices_[stage].push_back({limit - others, passes});
  }
}

bool StageRoom::operator()(int stage, Range groups) const {
  const double lasting = lasting_[groups.end] - lasting_[groups.begin];
  const double of_pass = of_pass_[groups.end] - of_pass_[groups.begin];
  return std::ranges::all_of(devices_[stage],
                             [&](const Device& own) { return lasting + own.passes * of_pass <= own.room; });
}

}  // namespace soybean
