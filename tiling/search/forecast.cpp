#include "tiling/search/forecast.h"

#include <numeric>

#include "tiling/lower/lower.h"

namespace soybean {
namespace {

/// In groups times pairs of devices: about a second of lowering for the worst plan.
constexpr double kMostLoweringWork = 3e5;
/// A limit on up to this many devices is held against the real memory plan, however long that takes.
constexpr int kMostDevicesForExactLimit = 64;

}  // namespace

Forecast::Forecast(const Graph& graph, const PlanRequest& request) : graph_(graph), request_(request) {
  const double devices = device_count(request.cuts);
  simulates_ = static_cast<double>(graph.groups().size()) * devices * devices <= kMostLoweringWork;
}

Timeline Forecast::timeline(const Plan& plan) const {
  const auto groups = static_cast<int>(graph_.groups().size());
  if (simulates_) return simulate(lower_for_timing(graph_, plan), request_.machine.value(), groups);
  const std::vector<double> costs = PlanCost(graph_, plan.cuts, request_.machine.value()).by_group(plan);
  return {std::accumulate(costs.begin(), costs.end(), 0.0), costs};
}

Footprint Forecast::footprint(const Plan& plan) const {
  const bool exact = simulates_ || (request_.memory_limit && plan.devices() <= kMostDevicesForExactLimit);
  return exact ? measure_footprint(lower(graph_, plan), request_.input_slots)
               : estimate_footprint(graph_, plan, request_.input_slots);
}

}  // namespace soybean
