#include "tiling/lower/lower.h"

#include <algorithm>
#include <map>
#include <utility>

#include "engine/core/error.h"
#include "engine/program/memory_plan.h"
#include "tiling/lower/draft.h"
#include "tiling/lower/interleave.h"
#include "tiling/lower/pass.h"
#include "tiling/plan/keeping.h"

namespace soybean {
namespace {

/// A parameter's tiles if the group that it follows had `split`.
Layout boxes_of(const Graph& graph, const Plan& plan, const ParameterGroup& own, const Split& split) {
  Layout boxes;
  for (int device = 0; device < plan.devices_used(); ++device)
    boxes.push_back(
        own.access.box(index_ranges(graph.groups()[own.follows].indices, split, plan.cuts, device, plan.shares)));
  return boxes;
}

/// The planned layouts, and the graph's own for each parameter that those lack or hold in a way that it cannot use.
ParameterLayouts layouts_for(const Graph& graph, const Graph& planned, const Plan& plan) {
  ParameterLayouts layouts = parameter_layouts(planned, plan);
  if (&graph == &planned) return layouts;
  std::map<std::string, size_t> places;
  for (const ParameterLayout& layout : layouts) places.emplace(layout.name, places.size());
  ParameterLayouts own;
  size_t next = 0;
  for (const auto& [id, group] : graph.parameter_groups()) {
    const size_t number = next++;
    const TensorInfo& info = graph.tensor(id);
    const auto [place, is_new] = places.try_emplace(info.name, layouts.size());
    ParameterLayout& layout = is_new ? layouts.emplace_back() : layouts[place->second];
    // An update works in the type of the parameter's first reader.
    const bool is_same = !is_new && layout.shape == info.shape;
    if (is_same && (group.nodes.empty() || layout.type == group.access.type)) {
      layout.frozen = layout.frozen && group.nodes.empty();
      continue;
    }
    if (own.empty()) own = parameter_layouts(graph, carry_over(plan, planned, graph));
    layout = own[number];
  }
  return layouts;
}

/// Gives each device its device id, among all that are offered. The other devices hold nothing and do nothing.
void take_device_ids(Program& program, const Plan& plan) {
  if (plan.device_ids.empty()) return;
  DeviceProgram idle;
  for (const auto list : {&DeviceProgram::persistent, &DeviceProgram::results}) {
    for (Placement& placement : idle.*list = program.devices.front().*list) {
      placement.box = placement.box.none();
      placement.data = {};
      placement.part.reset();
    }
  }
  std::vector<DeviceProgram> all(plan.offered, idle);
  for (int device = 0; device < std::ssize(plan.device_ids); ++device) {
    for (Instruction& instruction : program.devices[device].instructions) {
      if (auto* collective = std::get_if<Collective>(&instruction.action)) {
        for (int& member : collective->group) member = plan.device_ids[member];
      } else if (auto* exchange = std::get_if<SendRecv>(&instruction.action)) {
        for (SendRecv::Message& message : exchange->sends) message.peer = plan.device_ids[message.peer];
        for (SendRecv::Message& message : exchange->receives) message.peer = plan.device_ids[message.peer];
      }
    }
    all[plan.device_ids[device]] = std::move(program.devices[device]);
  }
  program.devices = std::move(all);
  program.cuts = program.tiers = {plan.offered};
}

}  // namespace

ParameterLayouts parameter_layouts(const Graph& graph, const Plan& plan) {
  for (const Node& node : graph.nodes()) {
    for (const int input : node.inputs) {
      if (graph.tensor(input).kind != TensorKind::Parameter || graph.parameter_groups().at(input).follows >= 0)
        continue;
      throw InputError(
          "parameter '{}' is read only through windows, as by concat, pad or a pool; pass it through another op first",
          graph.tensor(input).name);
    }
  }
  const ShardedParameters sharded(graph, plan);
  const std::map<int, std::vector<int>> mirrored = mirrored_parameters(graph, plan);
  ParameterLayouts layouts;
  for (const auto& [id, own] : graph.parameter_groups()) {
    const TensorInfo& info = graph.tensor(id);
    Layout boxes(plan.devices_used(), Box(info.shape, info.order));
    if (own.follows >= 0) boxes = boxes_of(graph, plan, own, plan.splits[own.follows]);
    for (const int reader : mirrored.contains(id) ? mirrored.at(id) : std::vector<int>()) {
      Split split = plan.splits[own.follows];
      for (size_t cut = 0; cut < split.size(); ++cut)
        split[cut] = is_placed(split[cut]) ? plan.splits[reader][cut] : split[cut];
      std::ranges::transform(boxes, boxes_of(graph, plan, own, split), boxes.begin(),
                             [](const Box& held, const Box& there) { return there.empty() ? held : there; });
    }
    layouts.push_back({info.name, info.shape, std::move(boxes), own.access.type, sharded.contains(id),
                       mirrored.contains(id), own.nodes.empty()});
  }
  return layouts;
}

std::vector<PassesToLower> programs_of(const Workload& step, const Plan& plan) {
  std::vector<PassToLower> all;
  for (const auto& [graph, count] : step.passes) all.insert(all.end(), count, {graph, Workload(*graph).batch()});
  std::vector<PassesToLower> programs;
  for (std::vector<PassToLower>& passes : group_into_programs(plan, all)) {
    if (programs.empty() || programs.back().passes != passes) programs.push_back({std::move(passes), 0});
    ++programs.back().count;
  }
  return programs;
}

Program sketch(const Graph& planned, const Plan& plan, const std::vector<PassToLower>& passes,
               const std::vector<int>& wanted, const std::shared_ptr<RouteBook>& routes) {
  const ParameterLayouts parameters = layouts_for(*passes.back().graph, planned, plan);
  std::map<std::pair<const Graph*, std::set<int>>, Program> distinct;
  std::vector<const Program*> each;
  for (const PassToLower& pass : passes) {
    const auto [found, is_new] = distinct.try_emplace({pass.graph, pass.keep});
    each.push_back(&found->second);
    if (!is_new) continue;
    const Graph& graph = *pass.graph;
    found->second = lower_pass(graph, &graph == &planned ? plan : carry_over(plan, planned, graph), parameters,
                               pass.keep, pass.only_updates, wanted, routes);
    for (DeviceProgram& device : found->second.devices) order_by_buffers(device);
  }
  if (passes.size() == 1) return std::move(distinct.begin()->second);
  Program program = interleave(each, plan);
  program.first_samples.clear();
  int64_t first = 0;
  for (const PassToLower& pass : passes) program.first_samples.push_back(std::exchange(first, first + pass.samples));
  for (DeviceProgram& device : program.devices) order_by_buffers(device);
  return program;
}

Program lower(const Graph& planned, const Plan& plan, const std::vector<PassToLower>& passes) {
  Program program = sketch(planned, plan, passes, {}, std::make_shared<RouteBook>());
  for (DeviceProgram& device : program.devices) plan_memory(device);
  take_device_ids(program, plan);
  return program;
}

Program lower(const Graph& graph, const Plan& plan, const std::set<int>& keep) {
  return lower(graph, plan, std::vector<PassToLower>{{&graph, 0, keep}});
}

}  // namespace soybean
