// What a plan keeps in memory, and what it gathers or computes again.

#pragma once

#include <map>
#include <set>
#include <vector>

#include "tiling/plan/plan.h"

namespace soybean {

/// Vectors are too small to be worth a transfer each.
inline bool is_shardable(const TensorInfo& parameter) { return parameter.shape.size() > 1; }

/// The parameters of a graph that are kept only as shards.
class ShardedParameters {
 public:
  ShardedParameters(const Graph& graph, std::set<int> parameters);
  /// Shards the shardable parameters that follow the plan's sharded groups.
  ShardedParameters(const Graph& graph, const Plan& plan);

  bool contains(int tensor) const { return parameters_.contains(tensor); }
  /// Whether `node` needs `tensor` gathered a second time. What the forward pass gathered last is kept for the start of
  /// the backward pass.
  bool is_gathered_again(const Node& node, int tensor) const {
    return node.backward && node.group != last_reader_ && contains(tensor);
  }

 private:
  std::set<int> parameters_;
  int last_reader_ = -1;
};

/// The tied parameters that several stages each keep a copy of, with one of the readers in each of those stages. Their
/// gradients are summed across the stages once a step. That needs the readers to split them alike; any other tied
/// parameter travels in each pass.
std::map<int, std::vector<int>> mirrored_parameters(const Graph& graph, const Plan& plan);

/// Every group that has weights to shard.
std::set<int> shardable_groups(const Graph& graph);

/// The groups to recompute for the least memory. The forward pass is cut into stretches where few values are live, as
/// between a transformer's blocks, and wherever a value leaves its stage. Only the values that cross those points are
/// kept, and all of the last stretch.
std::set<int> recomputable_groups(const Graph& graph, const Plan& plan);

}  // namespace soybean
