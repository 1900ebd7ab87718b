#include "tiling/search/forecast.h"

#include <numeric>

#include <cmath>
#include "tiling/lower/lower.h"

namespace soybean {
namespace {

/// In groups times pairs of devices: about a second of lowering for the worst plan.
constexpr double kMostLoweringWork = 3e5;
/// A limit on up to this many devices is held against the real memory plan, however long that takes.
constexpr int kMostDevicesForExactLimit = 64;

/// The plan's time on a machine where a round takes a second, and nothing else takes any.
int64_t estimate_transfers(const Workload& step, const Plan& plan) {
  constexpr double kEndless = 1e30;
  Machine counting{{DeviceKind::Gpu, kEndless, kEndless, 0}, {}};
  double bandwidth = kEndless;
  for (size_t cut = 0; cut < plan.cuts.size(); ++cut) {
    if (cut >= plan.alike.size() || !plan.alike[cut]) bandwidth *= 2;
    counting.crossings.push_back({bandwidth, 1});
  }
  return std::llround(PlanCost(step, plan.cuts, counting, {}, plan.alike).total(plan));
}

}  // namespace

Forecast::Forecast(Workload step, const PlanRequest& request) : step_(std::move(step)), request_(request) {
  const double devices = device_count(request.cuts);
  simulates_ = static_cast<double>(step_.graph->groups().size()) * devices * devices <= kMostLoweringWork;
}

Timeline Forecast::timeline(const Plan& plan) const {
  if (!simulates_) {
    const std::vector<double> costs =
        PlanCost(step_, plan.cuts, request_.machine.value(), {}, plan.alike).by_group(plan);
    return {std::accumulate(costs.begin(), costs.end(), 0.0), costs, estimate_transfers(step_, plan)};
  }
  const auto groups = static_cast<int>(step_.graph->groups().size());
  Timeline total{0, std::vector<double>(groups)};
  for (const Workload::Pass& pass : step_.passes) {
    const Timeline one =
        simulate(lower_for_timing(*pass.graph, step_.plan_of(pass, plan)), request_.machine.value(), groups);
    total.seconds += pass.count * one.seconds;
    total.transfers += pass.count * one.transfers;
    for (int group = 0; group < groups; ++group) total.per_group[group] += pass.count * one.per_group[group];
  }
  return total;
}

Footprint Forecast::footprint(const Plan& plan) const {
  const bool exact = simulates_ || (request_.memory_limit && plan.devices() <= kMostDevicesForExactLimit);
  if (!exact) return estimate_footprint(*step_.graph, plan, request_.input_slots);
  std::vector<Program> programs;
  for (const Workload::Pass& pass : step_.passes) programs.push_back(lower(*pass.graph, step_.plan_of(pass, plan)));
  return measure_footprint(programs, request_.input_slots);
}

}  // namespace soybean
