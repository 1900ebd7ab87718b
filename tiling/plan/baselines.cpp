#include "tiling/plan/baselines.h"

#include "engine/core/error.h"
#include "engine/core/random.h"
#include "tiling/plan/keeping.h"
#include "tiling/plan/stages.h"

namespace soybean {
namespace {

/// What a group splits under model parallelism, given the index that each earlier group splits.
int model_index(const Graph& graph, const Group& group, const std::vector<int>& earlier) {
  const Node& node = graph.nodes()[group.nodes.front()];
  const auto driver = [&](size_t input, int dim) {
    const int index = dim < 0 ? -1 : node.binding.inputs[input].dims[dim].index;
    return index >= 0 && group.indices[index].splittable() ? index : batch_index(group.indices);
  };
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    if (graph.tensor(node.inputs[i]).kind == TensorKind::Parameter)
      return driver(i, node.binding.inputs[i].dims.empty() ? -1 : 0);
  }
  const int input = node.inputs.front();
  if (graph.tensor(input).kind != TensorKind::Value) return batch_index(group.indices);
  return driver(0, graph.written_access(input).dim_of(earlier[graph.nodes()[graph.tensor(input).producer].group]));
}

/// Data parallel for the first `data_groups` groups and the losses, and model parallel for the rest.
Plan mixed_plan(const Graph& graph, const Cuts& cuts, size_t data_groups) {
  std::vector<bool> by_batch(graph.groups().size());
  std::fill_n(by_batch.begin(), data_groups, true);
  for (const int result : graph.results()) by_batch[graph.producer(result).group] = true;
  for (const Node& node : graph.nodes()) {
    if (node.parameter < 0 && graph.tensor(node.outputs.front()).shape.empty()) by_batch[node.group] = true;
  }

  Plan plan{cuts, {}};
  std::vector<int> indices;
  for (const Group& group : graph.groups()) {
    indices.push_back(by_batch[indices.size()] ? batch_index(group.indices) : model_index(graph, group, indices));
    plan.splits.emplace_back(cuts.size(), indices.back());
  }
  return plan;
}

int index_with_role(const IndexSpace& space, IndexRole role) {
  for (const int index : space.splittable()) {
    if (space[index].role == role) return index;
  }
  return batch_index(space);
}

/// The index of `node` that keeps input `i` where it was computed, or -1 if that left partial sums or cannot be
/// followed.
int inherited_index(const Graph& graph, const Node& node, size_t i, const std::vector<int>& earlier) {
  const int input = node.inputs[i];
  if (graph.tensor(input).kind != TensorKind::Value || graph.producer(input).group >= std::ssize(earlier)) return -1;
  const int dim = graph.written_access(input).dim_of(earlier[graph.producer(input).group]);
  const int index = dim < 0 ? -1 : node.binding.inputs[i].dims[dim].index;
  return index >= 0 && graph.groups()[node.group].indices[index].splittable() ? index : -1;
}

int megatron_index(const Graph& graph, const Group& group, const std::vector<int>& earlier) {
  const Node& node = graph.nodes()[group.nodes.front()];
  const int inherited = inherited_index(graph, node, 0, earlier);
  // A view of a parameter, such as the first rows of a table, leaves it split by its columns.
  if (const Access& first = node.binding.inputs[0]; graph.tensor(node.inputs[0]).kind == TensorKind::Parameter &&
                                                    !first.dims.empty() &&
                                                    group.indices[first.dims.back().index].splittable())
    return first.dims.back().index;
  if (!node.signature.is_product() || node.inputs.size() < 2 ||
      graph.tensor(node.inputs[1]).kind != TensorKind::Parameter)
    return inherited >= 0 ? inherited : index_with_role(group.indices, IndexRole::Sequence);
  const Access& weight = node.binding.inputs[1];
  if (weight.dim_of(inherited) >= 0) return inherited;
  for (const DimAccess& dim : weight.dims) {
    if (group.indices[dim.index].splittable() && node.binding.inputs[0].dim_of(dim.index) < 0) return dim.index;
  }
  return batch_index(group.indices);
}

/// How many of the first cuts make so many parts; -1 if no number does.
int cuts_making(const Cuts& cuts, int parts) {
  int count = 0;
  for (; count < std::ssize(cuts) && parts > 1 && parts % cuts[count] == 0; ++count) parts /= cuts[count];
  return parts == 1 ? count : -1;
}

}  // namespace

Plan data_parallel_plan(const Graph& graph, const Cuts& cuts) { return mixed_plan(graph, cuts, graph.groups().size()); }

Plan model_parallel_plan(const Graph& graph, const Cuts& cuts) { return mixed_plan(graph, cuts, 0); }

Plan owt_plan(const Graph& graph, const Cuts& cuts) {
  size_t data_groups = 0;
  for (const Node& node : graph.nodes()) {
    if (!node.signature.windows().empty()) data_groups = std::max(data_groups, static_cast<size_t>(node.group) + 1);
  }
  return mixed_plan(graph, cuts, data_groups);
}

Plan tensor_parallel_plan(const Graph& graph, const Cuts& cuts) {
  Plan plan{cuts, {}};
  std::vector<int> indices;
  for (const Group& group : graph.groups()) {
    indices.push_back(megatron_index(graph, group, indices));
    plan.splits.emplace_back(cuts.size(), indices.back());
  }
  return plan;
}

Plan fsdp_plan(const Graph& graph, const Cuts& cuts) {
  Plan plan = data_parallel_plan(graph, cuts);
  if (!cuts.empty()) plan.sharded = shardable_groups(graph);
  return plan;
}

Plan pipeline_plan(const Graph& graph, const Cuts& cuts) {
  Plan plan = data_parallel_plan(graph, cuts);
  place_stages(graph, {cuts.size()}, plan);
  return plan;
}

Cuts Hybrid::cuts(const Cuts& offered) const {
  if (cuts_making(offered, pipeline) >= 0 && cuts_making(offered, pipeline * data) >= 0) return offered;
  Cuts own;
  for (const int count : {pipeline, data, tensor}) {
    for (const int factor : factor_devices(count)) own.push_back(factor);
  }
  return own;
}

Plan hybrid_plan(const Graph& graph, const Cuts& cuts, const Hybrid& hybrid) {
  Plan plan = tensor_parallel_plan(graph, cuts);
  const Plan by_batch = data_parallel_plan(graph, cuts);
  const int by_data = cuts_making(cuts, hybrid.pipeline * hybrid.data);
  for (size_t group = 0; group < plan.splits.size(); ++group)
    std::copy_n(by_batch.splits[group].begin(), by_data, plan.splits[group].begin());
  place_stages(graph, {static_cast<size_t>(cuts_making(cuts, hybrid.pipeline))}, plan);
  if (hybrid.shards && hybrid.data > 1) plan.sharded = shardable_groups(graph);
  if (hybrid.recomputes) plan.recomputed = recomputable_groups(graph, plan);
  return plan;
}

Plan random_plan(const Graph& graph, const Cuts& cuts, uint64_t seed) {
  const Random random = Random(seed).fork("plan");
  uint64_t draws = 0;
  Plan plan{cuts, {}};
  for (const Group& group : graph.groups()) {
    Split& split = plan.splits.emplace_back();
    while (split.size() < cuts.size()) {
      const std::vector<int> legal = legal_indices(group.indices, split, cuts);
      split.push_back(legal.front() == kReplicated ? kReplicated : legal.at(random.below(draws++, std::ssize(legal))));
    }
  }
  return plan;
}

Plan random_mixed_plan(const Graph& graph, const Cuts& cuts, uint64_t seed) {
  const Random random = Random(seed).fork("mixture");
  uint64_t draws = 0;
  const auto below = [&](int64_t bound) { return random.below(draws++, bound); };
  // Picks no groups, or else about half or three quarters of them.
  const auto some_groups = [&] {
    std::set<int> groups;
    const int64_t quarters = below(2) == 0 ? 0 : 2 + below(2);
    for (int group = 0; group < std::ssize(graph.groups()); ++group) {
      if (below(4) < quarters && !graph.groups()[group].indices.is_replicated()) groups.insert(group);
    }
    return groups;
  };
  Plan plan = random_plan(graph, cuts, seed);
  for (Shares* shares : {&plan.shares, &plan.state_shares}) {
    for (const int sides : cuts) {
      for (std::vector<int64_t>& ratio = shares->emplace_back(below(2) * sides); int64_t & share : ratio)
        share = 1 + below(4);
    }
  }
  plan.sharded = some_groups();
  plan.recomputed = some_groups();
  if (!cuts.empty() && below(2) == 0) {
    Staging staging{static_cast<size_t>(1 + below(std::ssize(cuts))), some_groups()};
    plan.in_flight = static_cast<int>(below(2) * 5);
    for (int side = 0; side < device_count(cuts) / cut_stride(cuts, static_cast<int>(staging.cuts) - 1); ++side)
      staging.order.insert(staging.order.begin() + below(side + 1), side);
    if (below(2) == 0) staging.with_last = {0};
    place_stages(graph, staging, plan);
  }
  return plan;
}

}  // namespace soybean
