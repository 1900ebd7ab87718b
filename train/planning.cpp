#include "train/planning.h"

#include <algorithm>
#include <string_view>
#include <vector>

#include "engine/core/error.h"
#include "engine/core/text.h"
#include "tiling/plan/topology_file.h"
#include "tiling/report/explain.h"
#include "tiling/report/plan_file.h"
#include "tiling/search/forecast.h"

namespace soybean {
namespace {

/// The position of a flag's value among `words`.
template <typename Enum>
Enum choose_word(std::string_view flag, const std::string& value, const std::vector<std::string>& words) {
  const auto found = std::find(words.begin(), words.end(), value);
  if (found == words.end()) throw InputError("{} cannot be '{}'; {}", flag, value, suggest(value, words));
  return static_cast<Enum>(found - words.begin());
}

/// A topology has a say only if it is not assumed, and if its slowest cuts are those between the ranks.
Cuts choose_cuts(const Devices& devices, const FoundTopology& found) {
  if (!found.is_known) return devices.cuts();
  Cuts cuts = found.topology.cuts(devices.count());
  int parts = 1;
  for (size_t cut = 0; parts < devices.job().size(); ++cut) parts *= cuts[cut];
  return parts == devices.job().size() ? cuts : devices.cuts();
}

/// A layer's pin fixes the split of its first op.
Pins find_pins(const ModelGraphs& graphs, const Cuts& cuts) {
  Pins pins;
  const Graph& graph = *graphs.planned().graph;
  for (const Network::Pin& pin : graphs.planned().pins) {
    const auto first = std::ranges::find(graph.groups(), pin.layer, &Group::layer);
    try {
      // Dropout does nothing in evaluation.
      if (first == graph.groups().end() && graphs.planned_mode() != Mode::Training) continue;
      if (first == graph.groups().end()) throw InputError("it does nothing here, so it has no split");
      const auto group = static_cast<int>(first - graph.groups().begin());
      pins[group] = split_from_words(graph, group, pin.words, cuts);
    } catch (const InputError& error) {
      throw InputError("{}: {}", pin.origin, error.what());
    }
  }
  return pins;
}

/// Each device's limit is the lesser of what its GPU and the topology say, unless the settings give one for all.
void choose_limits(const PlanSettings& settings, const Devices& devices, PlanRequest& request) {
  if (settings.memory_limit) {
    request.memory_limit = parse_bytes(*settings.memory_limit);
    if (request.memory_limit) return;
    throw InputError("--memory-limit must be a size such as 512MiB or 16GB, not '{}'", *settings.memory_limit);
  }
  request.limits_cover_workspace = true;
  request.device_limits = devices.memory_per_worker();
  for (int device = 0; device < devices.count(); ++device) {
    const Processor& processor = request.machine.value().of(device);
    if (processor.memory == 0) continue;
    const int64_t usable = processor.kind == DeviceKind::Cpu ? processor.memory : usable_gpu_memory(processor.memory);
    request.device_limits.resize(devices.count());
    request.device_limits[device] = std::min(request.limit_of(device), usable);
  }
}

PlanRequest choose_request(const PlanSettings& settings, const Devices& devices, const FoundTopology& found,
                           const ModelGraphs& graphs) {
  const Topology& topology = found.topology;
  PlanRequest request{choose_cuts(devices, found), Strategy::parse(settings.strategy),
                      choose_word<Search>("--search", settings.search, {"auto", "exact", "recursive"}),
                      choose_word<Objective>("--objective", settings.objective, {"time", "bytes"})};
  request.machine = topology.machine(request.cuts);
  request.pins = find_pins(graphs, request.cuts);
  const bool gpus = devices.kind() == Devices::Kind::Any ? topology.processor.kind == DeviceKind::Gpu
                                                         : devices.kind() == Devices::Kind::Cuda;
  request.kind = gpus ? DeviceKind::Gpu : DeviceKind::Cpu;
  request.input_slots = gpus ? 2 : 1;
  request.threads = std::max(devices.most_threads(), 1);
  request.in_parts = graphs.in_parts();
  request.last_step = graphs.last_step();
  // Only the user's own topology is ground for leaving out devices that were asked for.
  request.may_idle = settings.topology || (found.is_known && devices.are_default());
  request.has_own_microbatches = graphs.recipe().microbatches_are_given;
  request.runs = devices.runs();
  choose_limits(settings, devices, request);
  return request;
}

/// Free host memory comes and goes, so it is a limit only for a search whose plan would not fit without one.
void fit_to_hosts(const Workload& step, const Devices& devices, PlanRequest& request, Planned& planned) {
  if (devices.host_memory_per_worker().empty() || request.memory_limit || request.strategy.kind != Strategy::Kind::Auto)
    return;
  PlanRequest limited = request;
  limited.device_limits = devices.host_memory_per_worker();
  for (int device = 0; device < devices.count(); ++device)
    limited.device_limits[device] = std::min(limited.device_limits[device], request.limit_of(device));
  const auto known = std::ranges::find(planned.forecasts, planned.plan, &Forecast::plan);
  if (known == planned.forecasts.end() || fit_of(planned.plan, known->footprint, limited, 0).fits()) return;
  try {
    planned = make_plan(step, limited);
    request = std::move(limited);
  } catch (const NoRoomError&) {
    // The workers of a rank share their frozen weights, which a plan does not count on.
    if (devices.count() == devices.job().size()) throw;
  }
}

}  // namespace

FoundTopology choose_topology(const PlanSettings& settings, const Devices& devices) {
  // What is measured may differ from run to run, and the plan and its rounding with it.
  const bool measures = settings.strategy == "auto" && settings.objective == "time" && !settings.plan &&
                        !devices.gpu_settings().deterministic;
  if (devices.runs() && (devices.kind() == Devices::Kind::Cuda || devices.job().machines() > 1)) {
    devices.job().require_same("--topology", settings.topology ? "given" : "not given");
    devices.job().require_same("the way to plan",
                               measures ? "a search for the fastest" : "another, or --deterministic");
  }
  FoundTopology found =
      settings.topology ? FoundTopology{read_topology(*settings.topology), true} : find_topology(devices, measures);
  found.topology.set_precision(devices.precision());
  if (const Processor* card = found.topology.card_without_bf16();
      card != nullptr && devices.precision() == Precision::Bf16 && !devices.runs())
    throw InputError("the card {} has no BF16; plan for it in fp32", card->name);
  return found;
}

Planning::Planning(const ModelGraphs& graphs, const Devices& devices, const PlanSettings& settings,
                   const FoundTopology& found)
    : topology(found.topology),
      is_assumed(!found.is_known),
      step(graphs.unplanned_workload()),
      request(choose_request(settings, devices, found, graphs)),
      name(settings.plan ? "saved" : settings.strategy) {
  if (!settings.plan) {
    planned = make_plan(step, request);
    fit_to_hosts(step, devices, request, planned);
    return;
  }
  planned.plan = read_plan(*settings.plan, step, request.in_parts);
  if (plan().devices() != devices.count()) {
    throw InputError("cannot use the plan {}: it was made for {}, and this run has {}. Change --devices.",
                     *settings.plan, plural(plan().devices(), "device"), devices.count());
  }
  if (plan().device_ids.empty()) {
    request.machine = request.machine.value().recut(request.cuts, plan().cuts);
    request.cuts = plan().cuts;
  }
  const Machine& machine = request.machine.value();
  planned.plan.set_machine(plan().device_ids.empty() ? machine
                                                     : machine.among(request.cuts, plan().device_ids, plan().cuts));
  require_fit(step, plan(), request, name);
}

}  // namespace soybean
