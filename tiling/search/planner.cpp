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

const std::vector<std::string>& strategy_names() {
  static const std::vector<std::string> names = {"auto",   "data", "model",    "owt",
                                                 "tensor", "fsdp", "pipeline", "random:SEED"};
  return names;
}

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
    default:
      return random_mixed_plan(graph, cuts, strategy.seed);
  }
}

/// How many micro-batches a strategy would like. Four for each stage leave a pipeline idle for under a fifth of a step.
int64_t microbatches_for(const Workload& step, const Cuts& cuts, Strategy strategy) {
  if (strategy.kind == Strategy::Kind::Random)
    return step.microbatches() + Random(strategy.seed).fork("parts").below(0, 3);
  if (strategy.kind != Strategy::Kind::Pipeline || step.microbatches() > 1 || cuts.empty()) return 0;
  return std::min<int64_t>(int64_t{4} * device_count(cuts), kMostPipelinedPasses);
}

}  // namespace

Strategy Strategy::parse(std::string_view text) {
  constexpr std::string_view kRandom = "random:";
  if (text.starts_with(kRandom)) {
    const std::optional<int64_t> seed = parse_integer(text.substr(kRandom.size()));
    if (!seed || *seed < 0) throw InputError("strategy '{}' needs a whole number for its seed, as in random:7", text);
    return {Kind::Random, static_cast<uint64_t>(*seed)};
  }
  const std::vector<std::string>& names = strategy_names();
  const auto found = std::find(names.begin(), names.end(), text);
  if (found == names.end()) throw InputError("there is no strategy '{}'; {}", text, suggest(text, names));
  return {static_cast<Kind>(found - names.begin())};
}

std::string Strategy::name() const {
  return kind == Kind::Random ? fmt::format("random:{}", seed) : strategy_names()[static_cast<size_t>(kind)];
}

int64_t PlanRequest::limit_of(int device) const {
  const int64_t own = device_limits.empty() ? 0 : device_limits[device];
  return memory_limit.value_or(own > 0 ? own : std::numeric_limits<int64_t>::max());
}

Plan fixed_plan(const Workload& step, const PlanRequest& request, Strategy strategy) {
  const int64_t parts = std::min(microbatches_for(step, request.cuts, strategy), step.batch());
  const bool adds = request.in_parts && parts > step.microbatches();
  Plan plan = plan_by(*(adds ? request.in_parts(parts) : step).graph, request.cuts, strategy);
  plan.microbatches = adds ? parts : 0;
  plan.set_machine(request.machine);
  return plan;
}

Plan single_device_plan(const Workload& step, const PlanRequest& request) {
  Plan plan = DeviceSets(step, request).fastest_device();
  plan.splits.resize(step.graph->groups().size());
  return plan;
}

void require_fit(const Workload& step, const Plan& plan, const PlanRequest& request, std::string_view name) {
  if (!request.is_limited()) return;
  const Forecaster forecaster(step, request);
  const Footprint footprint = forecaster.whole_footprint(plan);
  const Fit fit =
      fit_of(plan, footprint, request, request.limits_cover_workspace ? forecaster.workspace(plan, footprint) : 0);
  if (fit.fits()) return;
  throw NoRoomError(
      "the {} plan needs {} per device, and the limit is {} ({}). {} --strategy auto may find a plan that fits.", name,
      fit.need_in_words(), format_bytes(fit.limit), largest_tensors(footprint), fit.advice());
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
