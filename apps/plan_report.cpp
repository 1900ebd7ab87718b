#include "apps/plan_report.h"

#include "apps/table.h"
#include "engine/core/error.h"
#include "engine/core/text.h"
#include "tiling/cost/traffic.h"
#include "tiling/plan/baselines.h"
#include "tiling/report/explain.h"

namespace soybean {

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
  std::vector<int> weighted;
  for (int group = 0; group < std::ssize(graph.groups()); ++group) {
    const Node& node = graph.nodes()[graph.groups()[group].nodes.front()];
    const auto is_parameter = [&](int input) { return graph.tensor(input).kind == TensorKind::Parameter; };
    if (starts[group] == group && std::any_of(node.inputs.begin(), node.inputs.end(), is_parameter))
      weighted.push_back(group);
  }
  Table table({"layers", "split"}, 2);
  for (size_t first = 0, end = 0; first < weighted.size(); first = end) {
    const std::string split = split_in_words(graph, plan, weighted[first]);
    while (end < weighted.size() && split_in_words(graph, plan, weighted[end]) == split) ++end;
    const std::string& last = graph.groups()[weighted[end - 1]].layer;
    table.add({graph.groups()[weighted[first]].layer + (end - first > 1 ? " to " + last : ""), split});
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
