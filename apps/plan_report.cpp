#include "apps/plan_report.h"

#include <cctype>
#include "apps/table.h"
#include "engine/core/error.h"
#include "engine/core/text.h"
#include "tiling/cost/traffic.h"
#include "tiling/plan/baselines.h"
#include "tiling/report/explain.h"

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

PlanReport::PlanReport(const Session& session)
    : recipe(session.graphs().recipe()), planned(session.planning().planned) {
  const Workload step = session.graphs().workload();
  const Graph& graph = *step.graph;
  const Forecast forecast(step, session.planning().request);
  simulated = forecast.simulates();
  const auto add_contender = [&](const std::string& label, const Plan& plan) {
    contenders.push_back({label, predict_traffic(step, plan), forecast.timeline(plan), forecast.footprint(plan).bytes});
  };
  const Plan& plan = planned.plan;
  add_contender(session.planning().name, plan);
  for (const Strategy baseline : kBaselines)
    add_contender(
        baseline.name(),
        make_plan(graph, {.cuts = plan.cuts, .strategy = baseline, .machine = session.planning().request.machine})
            .plan);

  const std::vector<int> starts = layer_starts(graph);
  for (int group = 0; group < std::ssize(graph.groups()); ++group) {
    if (starts[group] == group) {
      layers.push_back(
          {group, graph.groups()[group].layer, graph.groups()[group].op, split_in_words(graph, plan, group)});
    }
    layers.back().bytes += contenders[0].traffic.per_group[group];
    layers.back().seconds += contenders[0].timeline.per_group[group];
    layers.back().memory_bytes += group_bytes(graph, group, plan.splits[group], plan.cuts);
  }
}

std::vector<std::string> plan_in_brief(const Session& session) {
  const Workload step = session.graphs().workload();
  const Graph& graph = *step.graph;
  const Plan& plan = session.planning().plan();
  if (plan.devices() == 1) return {"Plan: one device, so nothing is split."};
  const std::vector<int> starts = layer_starts(graph);
  std::vector<std::string> names;
  std::vector<std::string> splits;
  for (int group = 0; group < std::ssize(graph.groups()); ++group) {
    const Node& node = graph.nodes()[graph.groups()[group].nodes.front()];
    const auto is_parameter = [&](int input) { return graph.tensor(input).kind == TensorKind::Parameter; };
    if (starts[group] != group || std::ranges::none_of(node.inputs, is_parameter)) continue;
    names.push_back(graph.groups()[group].layer);
    splits.push_back(split_in_words(graph, plan, group));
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
  lines.front() = fmt::format("Plan ({}): sends {} per step; data parallelism sends {}.", session.planning().name,
                              format_bytes(predict_traffic(step, plan).total),
                              format_bytes(predict_traffic(step, data_parallel_plan(graph, plan.cuts)).total));
  return lines;
}

std::string batch_in_words(const Recipe& recipe) {
  return fmt::format("batch {}{}", recipe.batch,
                     recipe.microbatches > 1 ? fmt::format(" in {} micro-batches", recipe.microbatches) : "");
}

}  // namespace soybean
