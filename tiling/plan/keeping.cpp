#include "tiling/plan/keeping.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>
#include <vector>

#include "tiling/plan/lives.h"

namespace soybean {
namespace {

std::set<int> sharded_by(const Graph& graph, const Plan& plan) {
  std::set<int> parameters;
  for (const auto& [id, own] : graph.parameter_groups()) {
    if (plan.sharded.contains(own.follows) && is_shardable(graph.tensor(id))) parameters.insert(id);
  }
  return parameters;
}

/// The last group of each stretch but the final one. With s bytes saved in each of n stretches and c kept between them,
/// n·c + s is least where s is the root of c times all that is saved.
std::vector<int> stretch_ends(const ForwardLives& lives) {
  const double total = std::accumulate(lives.saved.begin(), lives.saved.end(), 0.0);
  std::vector<int> ends;
  double saved = 0;
  int best = -1;
  for (int group = 0; group + 1 < std::ssize(lives.saved); ++group) {
    saved += lives.saved[group];
    const auto ideal = [&](int end) { return std::sqrt(total * lives.crossing[end]); };
    if (1.5 * saved >= ideal(group) && (best < 0 || lives.crossing[group] < lives.crossing[best])) best = group;
    if (best < 0 || saved < 1.5 * ideal(best)) continue;
    ends.push_back(group = std::exchange(best, -1));
    saved = 0;
  }
  if (best >= 0) ends.push_back(best);
  return ends;
}

/// How the groups of a plan lie on one parameter.
struct Sharers {
  /// A reader for each way of being placed, and the placements of the groups that give the parameter a gradient.
  std::map<Split, int> readers;
  std::set<Split> givers;
  bool alike = true;
};

}  // namespace

std::map<int, std::vector<int>> mirrored_parameters(const Graph& graph, const Plan& plan) {
  if (plan.stages() == 1) return {};
  std::map<int, Sharers> all;
  const auto meet = [&](int parameter, int group, const Access& access) -> Sharers& {
    const ParameterGroup& own = graph.parameter_groups().at(parameter);
    Sharers& sharers = all[parameter];
    sharers.alike = sharers.alike && own.follows >= 0 && !plan.sharded.contains(own.follows) && !access.dims.empty() &&
                    tiled_alike(access, plan.splits[group], own.access, plan.splits[own.follows]);
    return sharers;
  };
  for (const Node& node : graph.nodes()) {
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const int id = node.inputs[i];
      if (node.parameter < 0 && graph.tensor(id).kind == TensorKind::Parameter) {
        meet(id, node.group, node.binding.inputs[i])
            .readers.try_emplace(placement_of(plan.splits[node.group]), node.group);
      } else if (node.parameter >= 0 && graph.enters_parameter_group(node, i)) {
        const int giver = graph.producer(id).group;
        meet(node.parameter, giver, graph.written_access(id)).givers.insert(placement_of(plan.splits[giver]));
      }
    }
  }
  std::map<int, std::vector<int>> mirrored;
  for (const auto& [id, sharers] : all) {
    const bool all_give = std::ranges::equal(sharers.readers, sharers.givers, {}, &std::pair<const Split, int>::first);
    if (!sharers.alike || sharers.readers.size() < 2 ||
        !((all_give && graph.tensor(id).learned) || sharers.givers.empty()))
      continue;
    for (const auto& [placement, group] : sharers.readers) mirrored[id].push_back(group);
  }
  return mirrored;
}

ShardedParameters::ShardedParameters(const Graph& graph, std::set<int> parameters)
    : parameters_(std::move(parameters)) {
  for (const Node& node : graph.nodes()) {
    if (!node.backward && std::ranges::any_of(node.inputs, [&](int input) { return contains(input); }))
      last_reader_ = node.group;
  }
}

ShardedParameters::ShardedParameters(const Graph& graph, const Plan& plan)
    : ShardedParameters(graph, sharded_by(graph, plan)) {}

std::set<int> shardable_groups(const Graph& graph) {
  std::set<int> groups;
  for (const auto& [id, own] : graph.parameter_groups()) {
    if (own.follows >= 0 && is_shardable(graph.tensor(id))) groups.insert(own.follows);
  }
  return groups;
}

std::set<int> recomputable_groups(const Graph& graph, const Plan& plan) {
  const ForwardLives lives(graph);
  std::set<int> groups;
  if (std::ranges::all_of(lives.saved, [](double bytes) { return bytes == 0; })) return groups;
  const StageNumbers stages(plan);
  int group = 0;
  for (const int end : stretch_ends(lives)) {
    for (; group <= end; ++group) {
      const int reader = lives.last_reader[group];
      if (reader <= end && stages.of_group(reader) == stages.of_group(group) &&
          !graph.groups()[group].indices.is_replicated())
        groups.insert(group);
    }
  }
  return groups;
}

}  // namespace soybean
