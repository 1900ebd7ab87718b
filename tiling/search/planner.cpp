#include "tiling/search/planner.h"

#include <algorithm>
#include <limits>

#include "engine/core/error.h"
#include "engine/core/random.h"
#include "engine/core/stopwatch.h"
#include "engine/core/text.h"
#include "tiling/plan/baselines.h"
#include "tiling/search/auto_planner.h"
#include "tiling/search/device_sets.h"
#include "tiling/search/forecast.h"

namespace soybean {
namespace {

Plan plan_by(const Graph& graph, const Cuts& cuts, Strategy strategy) {
  switch (strategy.kind) {
    case Strategy::Kind::Data:
      return data_parallel_plan(graph, cuts);
    case Strategy::Kind::Model:
      return model_parallel_plan(graph, cuts);
    case Strategy::Kind::Owt:
      return owt_plan(graph, cuts);
    case Strategy::Kind::Tensor:
      return tensor_parallel_plan(graph, cuts);
    case Strategy::Kind::Fsdp:
      return fsdp_plan(graph, cuts);
    case Strategy::Kind::Pipeline:
      return pipeline_plan(graph, cuts);
    case Strategy::Kind::Hybrid:
      return hybrid_plan(graph, strategy.hybrid.cuts(cuts), strategy.hybrid);
    default:
      return random_mixed_plan(graph, cuts, strategy.seed);
  }
}

/// How many micro-batches a strategy would like. Four for each stage leave a pipeline idle for under a fifth of a step.
int64_t microbatches_for(const Workload& step, const PlanRequest& request, Strategy strategy) {
  const Cuts& cuts = request.cuts;
  if (strategy.kind == Strategy::Kind::Random)
    return step.microbatches() + Random(strategy.seed).fork("parts").below(0, 3);
  if (strategy.kind != Strategy::Kind::Pipeline || step.microbatches() > 1 || request.has_own_microbatches ||
      cuts.empty())
    return 0;
  return even_microbatches(step.batch(), std::min<int64_t>(int64_t{4} * device_count(cuts), kMostPipelinedPasses));
}

}  // namespace

int64_t PlanRequest::limit_of(int device) const {
  const int64_t own = device_limits.empty() ? 0 : device_limits[device];
  return memory_limit.value_or(own > 0 ? own : std::numeric_limits<int64_t>::max());
}

Plan fixed_plan(const Workload& step, const PlanRequest& request, Strategy strategy) {
  if (strategy.kind == Strategy::Kind::Hybrid && strategy.hybrid.devices() != device_count(request.cuts)) {
    throw InputError("the strategy {} is for {}, and this run has {}", strategy.name(),
                     plural(strategy.hybrid.devices(), "device"), device_count(request.cuts));
  }
  const int64_t parts = std::min(microbatches_for(step, request, strategy), step.batch());
  const bool adds = request.in_parts && parts > step.microbatches();
  Plan plan = plan_by(*(adds ? request.in_parts(parts) : step).graph, request.cuts, strategy);
  plan.microbatches = adds ? parts : 0;
  plan.set_machine(request.machine);
  if (request.machine && plan.cuts != request.cuts) plan.set_machine(request.machine->recut(request.cuts, plan.cuts));
  return plan;
}

Plan single_device_plan(const Workload& step, const PlanRequest& request) {
  Plan plan = DeviceSets(step, request).singles().front();
  plan.splits.resize(step.graph->groups().size());
  return plan;
}

void require_fit(const Workload& step, const Plan& plan, const PlanRequest& request, std::string_view name) {
  if (!request.is_limited()) return;
  const Forecaster forecaster(step, request);
  Forecast forecast{plan, {}, forecaster.footprint(plan)};
  forecaster.complete(forecast);
  const Fit fit = forecaster.fit(forecast);
  if (fit.fits()) return;
  throw NoRoomError(
      "the {} plan needs {} per device, and the limit is {} ({}). {} --strategy auto may find a plan that fits.", name,
      fit.need_in_words(), format_bytes(fit.limit), largest_tensors(forecast.footprint), fit.advice());
}

Planned make_plan(const Workload& step, const PlanRequest& request) {
  const Stopwatch stopwatch;
  Planned planned;
  if (request.strategy.kind == Strategy::Kind::Auto) {
    planned = plan_automatically(step, request);
  } else {
    planned.plan = fixed_plan(step, request, request.strategy);
    require_fit(step, planned.plan, request, request.strategy.name());
  }
  planned.search_seconds = stopwatch.seconds();
  return planned;
}

}  // namespace soybean
