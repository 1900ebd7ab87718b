#include "train/report/plan_report.h"

#include <map>

#include "engine/core/error.h"
#include "engine/core/text.h"
#include "tiling/cost/group_memory.h"
#include "tiling/cost/traffic.h"
#include "tiling/report/explain.h"
#include "train/report/table.h"

namespace soybean {
namespace {

constexpr size_t kMostBriefRows = 12;

const char* topology_option(Front front) { return front == Front::Command ? "--topology" : "topology="; }

std::optional<std::string> beside_one_device(const Plan& plan, double seconds, double alone, Front front) {
  if (plan.devices_used() == 1 || seconds <= 1.02 * alone) return std::nullopt;
  return fmt::format(
      "One device should be faster: {} a step, against {} on these {}. Use fewer devices or a larger batch, or give "
      "auto a {}, so that it can choose.",
      format_duration(alone), format_duration(seconds), plan.devices_used(), topology_option(front));
}

std::string describe_machine(const Planning& planning, int devices, Front front) {
  const Topology& topology = planning.topology;
  const bool is_stretched = devices > topology.devices() && topology.devices() > 1;
  const std::string name =
      fmt::format("'{}'{}", topology.name, is_stretched ? fmt::format(", stretched to {} devices", devices) : "");
  return planning.is_assumed
             ? fmt::format("Times assume the topology {}; pass {} for another.", name, topology_option(front))
             : fmt::format("Times are predicted for the topology {}.", name);
}

/// docs/predictions.md has the runs behind these figures.
std::string describe_accuracy(const Planning& planning) {
  if (planning.is_assumed)
    return "On other devices they may be off by several times; 'soybean profile' measures yours.";
  return planning.topology.processor.kind == DeviceKind::Cpu
             ? "After 'soybean profile', such times were off by up to 29% on our CPUs."
             : "Beside other programs' published runs, the median error was 6% on H100s and 22% elsewhere. We have "
               "timed no GPU.";
}

/// The ids that the model looks up in a table.
int64_t tokens_of(const Graph& graph, int64_t batch) {
  for (const Node& node : graph.nodes()) {
    if (node.backward || node.op->name() != "embedding") continue;
    for (const int input : node.inputs) {
      const TensorInfo& ids = graph.tensor(input);
      if (ids.is_batched() && ids.shape.size() == 2 && !is_floating(ids.element)) return batch * ids.shape[1];
    }
  }
  return 0;
}

/// "layers.3" for "model.layers.3.mlp.up", and "embed_tokens" for "model.embed_tokens".
std::string short_name_of(const LayerReport& layer) {
  // From Python, it has the name of the module that computes the loss.
  if (layer.op == "head") return "the head";
  std::string block = block_of(layer.name);
  const size_t last = block.rfind('.');
  if (last == std::string::npos || last == 0) return block;
  return block.substr((parse_integer(block.substr(last + 1)) ? block.rfind('.', last - 1) : last) + 1);
}

/// By stage, its first and last blocks or layers.
std::vector<std::string> layers_by_stage(const Plan& plan, const LayerRows& layers) {
  if (plan.stages() == 1) return {plan.devices_used() == 1 ? "all" : "its part of all"};
  // By stage, the first and last names of each run of layers.
  std::map<int, std::vector<std::array<std::string, 2>>> runs;
  std::vector<std::string> spread;
  int before = -1;
  for (const LayerReport& layer : with_weights(layers)) {
    const std::string name = short_name_of(layer);
    if (layer.stage < 0) {
      if (spread.empty() || spread.back() != name) spread.push_back(name);
      continue;
    }
    if (std::exchange(before, layer.stage) != layer.stage) runs[layer.stage].push_back({name});
    runs[layer.stage].back()[1] = name;
  }
  std::vector<std::string> words;
  for (int stage = 0; stage < plan.stages(); ++stage) {
    std::vector<std::string> own;
    for (const auto& [first, last] : runs[stage]) own.push_back(first == last ? first : first + " to " + last);
    if (own.size() > 2) own = {own.front(), "others"};
    words.push_back(own.empty() ? "none with weights" : fmt::to_string(fmt::join(own, ", and ")));
    if (!spread.empty())
      words.back() += ", and part of " + (spread.size() > 2 ? "others" : fmt::to_string(fmt::join(spread, " and ")));
  }
  return words;
}

std::vector<DeviceReport> describe_devices(const PlanRequest& request, const Forecast& forecast,
                                           const LayerRows& layers) {
  const Plan& plan = forecast.plan;
  std::vector<DeviceReport> all;
  for (int device = 0; device < plan.devices(); ++device) {
    const Processor& own = request.machine.value().of(device);
    const std::string name = !own.name.empty() ? own.name : own.kind == DeviceKind::Cpu ? "cpu" : "gpu";
    const bool is_limited = request.limit_of(device) < std::numeric_limits<int64_t>::max();
    all.push_back({name, "idle", 0, own.memory > 0 ? own.memory : is_limited ? request.limit_of(device) : 0});
  }
  const std::vector<std::string> by_stage = layers_by_stage(plan, layers);
  const StageNumbers stages(plan);
  for (int device = 0; device < plan.devices_used(); ++device) {
    DeviceReport& own = all[plan.device_id(device)];
    own.layers = by_stage[stages.of_device(device)];
    own.peak_memory_bytes = forecast.footprint.per_device[device];
    if (!forecast.timeline.usage.empty()) own.usage = forecast.timeline.usage[device];
  }
  return all;
}

}  // namespace

PlanReport::PlanReport(const Session& session, std::string name, Front of)
    : model(std::move(name)),
      front(of),
      recipe(session.graphs().recipe()),
      machine(describe_machine(session.planning(), session.devices().count(), front)),
      accuracy(describe_accuracy(session.planning())),
      planned(session.planning().planned) {
  const Planning& planning = session.planning();
  const PlanRequest& request = planning.request;
  const Graph& graph = *session.graphs().planned().graph;
  const Forecaster forecaster(planning.step, request);
  const Plan& plan = planned.plan;
  simulated = forecaster.simulates();
  parameters = graph.parameter_count();
  for (const auto& [id, own] : graph.parameter_groups())
    trained_parameters += graph.tensor(id).learned && !own.nodes.empty() ? volume(graph.tensor(id).shape) : 0;
  tokens = tokens_of(graph, recipe.batch);

  const std::vector<Forecast> known = std::exchange(planned.forecasts, {});
  const auto add_contender = [&](const std::string& label, const Forecast& forecast) {
    const Plan& own = forecast.plan;
    const Workload step = forecaster.step_of(own);
    contenders.push_back({label, predict_traffic(step, own), forecast.timeline, forecast.footprint.bytes, own.stages(),
                          step.microbatches(), own.devices_used(), forecaster.fit(forecast).fits(),
                          forecast.is_estimate});
  };
  Forecast chosen = forecaster.of(plan, known);
  forecaster.complete(chosen);
  add_contender(planning.name, chosen);
  const auto add_baseline = [&](const std::string& label, const Plan& own) {
    std::optional<Forecast> found = own == plan ? std::optional(chosen) : std::nullopt;
    if (!found && std::ranges::count(known, own, &Forecast::plan) == 0) found = forecaster.rule_out(own, seconds());
    add_contender(label, found ? *found : forecaster.of(own, known));
  };
  for (const Strategy& baseline : kBaselines)
    add_baseline(baseline.name(), fixed_plan(planning.step, request, baseline));
  add_baseline("single", single_device_plan(planning.step, request));
  workspace_bytes = forecaster.workspace(plan, chosen.footprint);
  spare_logit_bytes = request.kind == DeviceKind::Gpu ? chosen.footprint.keepable : 0;
  // Weights and checkpoints pass through the host one tensor at a time, and each is copied once there.
  for (const int id : graph.tensors_of(TensorKind::Parameter))
    host_bytes = std::max(host_bytes, 2 * volume(graph.tensor(id).shape) * kElementBytes);
  notes = devices_in_words(plan);
  const auto advice = beside_one_device(plan, seconds(), contenders.back().timeline.seconds, front);
  if (advice && contenders.back().fits) notes.push_back(*advice);

  layers = layers_of(graph, plan);
  const GroupMemory memory(graph, plan);
  for (int group = 0, row = 0; group < std::ssize(graph.groups()); ++group) {
    if (row + 1 < std::ssize(layers) && layers[row + 1].group == group) ++row;
    layers[row].bytes += contenders[0].traffic.per_group[group];
    layers[row].seconds += contenders[0].timeline.per_group[group];
    layers[row].memory_bytes += memory.bytes(group, plan.splits[group], plan.cuts);
  }
  devices = describe_devices(request, chosen, layers);
}

const Contender* PlanReport::yardstick() const {
  if (contenders[1].fits) return &contenders[1];
  const auto rank = [](const Contender& own) { return std::pair(!own.fits, own.timeline.seconds); };
  const Contender& fastest = *std::ranges::min_element(contenders.begin() + 1, contenders.end(), {}, rank);
  return fastest.fits ? &fastest : nullptr;
}

std::string PlanReport::speedup(const Contender& contender) const {
  if (yardstick() == nullptr || !contender.fits) return "-";
  return fmt::format("{:.2f}", yardstick()->timeline.seconds / contender.timeline.seconds);
}

std::vector<std::string> plan_in_brief(const Session& session) {
  const Workload step = session.graphs().workload();
  const Planning& planning = session.planning();
  const Plan& plan = planning.plan();
  const std::vector<std::string> notes = devices_in_words(plan);
  if (plan.devices_used() == 1) {
    const std::string more =
        fmt::to_string(fmt::join(notes, " ")) + (plan.recomputed.empty() ? "" : " It recomputes to save memory.");
    return {"Plan: one device, so nothing is split." + (notes.empty() ? more : " " + more)};
  }

  const LayerRows weighted = with_weights(layers_of(*step.graph, plan));
  LayerRows rows = join_runs(weighted);
  if (const LayerRows folded = join_runs(fold_blocks(weighted)); folded.size() < rows.size()) rows = folded;
  Table table({"layers", "split"}, 2);
  for (size_t i = 0; i < std::min(rows.size(), kMostBriefRows); ++i) table.add({rows[i].name, rows[i].split});
  if (rows.size() > kMostBriefRows) table.add({fmt::format("and {} more", rows.size() - kMostBriefRows), ""});
  std::vector<std::string> lines = split_text(table.format(), '\n');
  lines.pop_back();
  lines.front() = fmt::format(
      "Plan ({}): sends {} per step; data parallelism sends {}.", session.planning().name,
      format_bytes(predict_traffic(step, plan).total),
      format_bytes(
          predict_traffic(planning.step, fixed_plan(planning.step, planning.request, {Strategy::Kind::Data})).total));
  lines.insert(lines.end(), notes.begin(), notes.end());
  return lines;
}

std::optional<std::string> advice_on_devices(const Session& session) {
  const Planning& planning = session.planning();
  if (planning.plan().devices_used() == 1) return std::nullopt;
  const Forecaster forecaster(planning.step, planning.request);
  const Forecast single =
      forecaster.of(single_device_plan(planning.step, planning.request), planning.planned.forecasts);
  if (!forecaster.fit(single).fits()) return std::nullopt;
  return beside_one_device(planning.plan(), forecaster.of(planning.plan(), planning.planned.forecasts).timeline.seconds,
                           single.timeline.seconds, Front::Command);
}

std::string batch_in_words(const Recipe& recipe) {
  return fmt::format("batch {}{}", recipe.batch,
                     recipe.microbatches > 1 ? fmt::format(" in {} micro-batches", recipe.microbatches) : "");
}

}  // namespace soybean
