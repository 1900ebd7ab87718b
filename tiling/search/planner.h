#pragma once

#include <array>
#include <string>
#include <string_view>

#include "tiling/cost/cost.h"
#include "tiling/cost/footprint.h"
#include "tiling/cost/simulate.h"
#include "tiling/search/strategy.h"

namespace soybean {

enum class Search {
  Auto,  ///< Exact where that takes about a second; otherwise recursive, then improved.
  Exact,
  Recursive,
};

/// What `auto` minimises: the forecast time of a step, or the bytes that it sends. Under Bytes, as in the paper, every
/// group is split evenly over all the devices, and there are no stages.
enum class Objective { Time, Bytes };

struct PlanRequest {
  Cuts cuts;
  Strategy strategy = {};
  Search search = Search::Auto;
  Objective objective = Objective::Bytes;
  /// The machine, with one crossing per cut. Without a machine, no two cuts are alike, and nothing can be timed.
  std::optional<Machine> machine = {};
  /// Pins bind only the strategy `auto`.
  Pins pins = {};
  /// The most that any device's arena may take, with `input_slots` copies of the input.
  std::optional<int64_t> memory_limit = {};
  int input_slots = 1;
  /// Without a `memory_limit`: a limit for each device, or 0 for one that has none.
  std::vector<int64_t> device_limits = {};
  /// Whether the limits must hold the kernels' workspace too, as devices of this kind, or CPU workers of `threads`
  /// threads, take it.
  bool limits_cover_workspace = false;
  DeviceKind kind = DeviceKind::Cpu;
  int threads = 1;
  /// Set if a plan may run the step in more micro-batches, to fill a pipeline or to save memory. That cannot change the
  /// result if samples never meet before the loss.
  StepInParts in_parts = {};
  /// Any shorter step that must fit too, as an epoch's last must. Its uneven tiles may need other buffers.
  StepInParts last_step = {};
  /// Whether `auto` may leave devices idle to save time. An assumed topology is only a guess, and no ground for that.
  bool may_idle = false;
  /// Whether the step's micro-batches were asked for, so that `pipeline` adds none to a single one.
  bool has_own_microbatches = false;
  /// Whether the plan is to run here. If not, a huge one's memory is that of the devices and passes that are forecast.
  bool runs = true;

  bool is_limited() const { return memory_limit || !device_limits.empty(); }
  int64_t limit_of(int device) const;
};

/// A plan with its predicted time and memory.
struct Forecast {
  Plan plan;
  Timeline timeline;
  Footprint footprint;
  /// Whether those are sums over the groups, and the plan was not lowered.
  bool is_estimate = false;
};

struct Planned {
  Plan plan;
  /// Whether an exact search proved the plan best for an additive cost, and neither a limit nor another candidate
  /// displaced it.
  bool optimal = false;
  double search_seconds = 0;
  /// The forecasts of the plans that the search has simulated, so that a report need not simulate them again.
  std::vector<Forecast> forecasts = {};
};

/// The same step and request always give the same plan. `auto` never costs more than a baseline that keeps to the
/// pins and the limit, though under the objective of bytes it takes no stages. Throws InputError if no plan that it
/// finds fits the limit.
Planned make_plan(const Workload& step, const PlanRequest& request);

/// The plan of any strategy but `auto`, whether or not it fits. Unless the step has micro-batches already, `pipeline`
/// takes about four for each stage where the request allows. Throws InputError for a hybrid of other devices.
Plan fixed_plan(const Workload& step, const PlanRequest& request, Strategy strategy);

/// The whole step on the fastest device.
Plan single_device_plan(const Workload& step, const PlanRequest& request);

/// Throws InputError, with the largest tensors, unless `plan` fits the request's limit. `name` is the plan's.
void require_fit(const Workload& step, const Plan& plan, const PlanRequest& request, std::string_view name);

}  // namespace soybean
