#include "train/report/plan_report.h"

#include <cctype>
#include "engine/core/error.h"
#include "engine/core/text.h"
#include "tiling/cost/group_memory.h"
#include "tiling/cost/traffic.h"
#include "tiling/report/explain.h"
#include "train/report/table.h"

namespace soybean {

namespace {

/// The place in a name of the first number that ends a part of it and has more after it, as in h.11.attn.
Range block_number(const std::string& name) {
  for (size_t end = name.find_first_of("./", 1); end != std::string::npos; end = name.find_first_of("./", end + 1)) {
    const size_t begin = name.find_last_not_of("0123456789", end - 1) + 1;
    if (begin < end && (begin == 0 || std::ispunct(static_cast<unsigned char>(name[begin - 1])) != 0))
      return {static_cast<int64_t>(begin), static_cast<int64_t>(end)};
  }
  return {};
}

std::optional<std::string> beside_one_device(const Plan& plan, double seconds, double alone) {
  if (plan.devices_used() == 1 || seconds <= 1.02 * alone) return std::nullopt;
  return fmt::format(
      "One device should be faster: {} a step, against {} on these {}. Use fewer --devices or a larger --batch, or "
      "give auto a --topology, so that it can choose.",
      format_duration(alone), format_duration(seconds), plan.devices_used());
}

std::string describe_machine(const Topology& topology, bool was_given, int devices) {
  const std::string stretched = devices > topology.devices() ? fmt::format(", stretched to {} devices", devices) : "";
  return was_given
             ? fmt::format("Times are predicted for the topology '{}'{}.", topology.name, stretched)
             : fmt::format("Times assume the topology '{}'{}; pass --topology for another.", topology.name, stretched);
}

}  // namespace

std::vector<Repeat> find_repeats(const std::vector<std::string>& names, const std::vector<std::string>& contents) {
  const auto block_of = [&](size_t i) { return names[i].substr(0, block_number(names[i]).end); };
  const auto pattern_of = [&](size_t i) {
    return std::string(names[i]).erase(block_number(names[i]).begin, block_number(names[i]).size()) + "\n" +
           contents[i];
  };
  std::vector<Repeat> repeats;
  for (size_t first = 0, end = 0; first < names.size(); first = end) {
    for (end = first + 1; end < names.size() && !block_of(first).empty() && block_of(end) == block_of(first);) ++end;
    bool is_alike = !repeats.empty() && repeats.back().length == end - first && !block_of(first).empty();
    for (size_t i = first; i < end && is_alike; ++i)
      is_alike = pattern_of(i) == pattern_of(repeats.back().first + i - first);
    is_alike ? void(++repeats.back().count) : repeats.push_back({first, end - first});
  }
  return repeats;
}

std::string repeated_name(const std::vector<std::string>& names, const Repeat& repeat, size_t i) {
  std::string name = names[repeat.first + i];
  if (repeat.count == 1) return name;
  const std::string& last = names[repeat.first + (repeat.count - 1) * repeat.length];
  return name.insert(block_number(name).end, "-" + last.substr(block_number(last).begin, block_number(last).size()));
}

PlanReport::PlanReport(const Session& session, std::string name, bool was_given)
    : model(std::move(name)),
      recipe(session.graphs().recipe()),
      machine(describe_machine(session.planning().topology, was_given, session.devices().count())),
      planned(session.planning().planned) {
  const Planning& planning = session.planning();
  const PlanRequest& request = planning.request;
  const Graph& graph = *session.graphs().planned().graph;
  const Forecaster forecaster(planning.step, request);
  const Plan& plan = planned.plan;
  simulated = forecaster.simulates();
  std::vector<Forecast> known = std::exchange(planned.forecasts, {});
  const auto add_contender = [&](const std::string& label, const Plan& own) {
    const Workload step = forecaster.step_of(own);
    Forecast forecast = forecaster.of(own, known);
    if (contenders.empty() && forecast.footprint.is_partial) forecast.footprint = forecaster.whole_footprint(own);
    contenders.push_back({label, predict_traffic(step, own), forecast.timeline, forecast.footprint.bytes, own.stages(),
                          step.microbatches(), own.devices_used(), fit_of(own, forecast.footprint, request, 0).fits()});
    known.insert(known.begin(), std::move(forecast));
  };
  add_contender(planning.name, plan);
  for (const Strategy baseline : kBaselines)
    add_contender(baseline.name(), fixed_plan(planning.step, request, baseline));
  add_contender("single", single_device_plan(planning.step, request));

  const Footprint& footprint = std::ranges::find(known, plan, &Forecast::plan)->footprint;
  workspace_bytes = forecaster.workspace(plan, footprint);
  spare_logit_bytes = request.kind == DeviceKind::Gpu ? footprint.keepable : 0;
  // Weights and checkpoints pass through the host one tensor at a time, and each is copied once there.
  for (const int id : graph.tensors_of(TensorKind::Parameter))
    host_bytes = std::max(host_bytes, 2 * volume(graph.tensor(id).shape) * kElementBytes);
  notes = devices_in_words(plan);
  const auto advice = beside_one_device(plan, contenders.front().timeline.seconds, contenders.back().timeline.seconds);
  if (advice && contenders.back().fits) notes.push_back(*advice);

  const std::vector<int> starts = layer_starts(graph);
  const GroupMemory memory(graph, plan);
  for (int group = 0; group < std::ssize(graph.groups()); ++group) {
    if (starts[group] == group) {
      layers.push_back({group, graph.groups()[group].layer, graph.groups()[group].op,
                        layer_in_words(graph, plan, group), plan.stage_of(group)});
    }
    layers.back().bytes += contenders[0].traffic.per_group[group];
    layers.back().seconds += contenders[0].timeline.per_group[group];
    layers.back().memory_bytes += memory.bytes(group, plan.splits[group], plan.cuts);
  }
}

std::vector<std::string> plan_in_brief(const Session& session) {
  const Workload step = session.graphs().workload();
  const Graph& graph = *step.graph;
  const Planning& planning = session.planning();
  const Plan& plan = planning.plan();
  const std::vector<std::string> notes = devices_in_words(plan);
  if (plan.devices_used() == 1) {
    const std::string more =
        fmt::to_string(fmt::join(notes, " ")) + (plan.recomputed.empty() ? "" : " It recomputes to save memory.");
    return {"Plan: one device, so nothing is split." + (notes.empty() ? more : " " + more)};
  }
  const std::vector<int> starts = layer_starts(graph);
  std::vector<std::string> names;
  std::vector<std::string> splits;
  for (int group = 0; group < std::ssize(graph.groups()); ++group) {
    const Node& node = graph.nodes()[graph.groups()[group].nodes.front()];
    const auto is_parameter = [&](int input) { return graph.tensor(input).kind == TensorKind::Parameter; };
    if (starts[group] != group || std::ranges::none_of(node.inputs, is_parameter)) continue;
    names.push_back(graph.groups()[group].layer);
    splits.push_back(layer_in_words(graph, plan, group));
  }
  std::vector<std::pair<std::string, std::string>> rows;
  for (const Repeat& repeat : find_repeats(names, splits)) {
    for (size_t i = 0; i < repeat.length; ++i)
      rows.emplace_back(repeated_name(names, repeat, i), splits[repeat.first + i]);
  }
  Table table({"layers", "split"}, 2);
  for (size_t first = 0, end = 0; first < rows.size(); first = end) {
    while (end < rows.size() && rows[end].second == rows[first].second) ++end;
    table.add({rows[first].first + (end - first > 1 ? " to " + rows[end - 1].first : ""), rows[first].second});
  }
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
  if (!fit_of(single.plan, single.footprint, planning.request, 0).fits()) return std::nullopt;
  return beside_one_device(planning.plan(), forecaster.of(planning.plan(), planning.planned.forecasts).timeline.seconds,
                           single.timeline.seconds);
}

std::string batch_in_words(const Recipe& recipe) {
  return fmt::format("batch {}{}", recipe.batch,
                     recipe.microbatches > 1 ? fmt::format(" in {} micro-batches", recipe.microbatches) : "");
}

}  // namespace soybean
