// The changes to a training graph that a plan may ask for. None changes what it computes.

#include <algorithm>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "engine/graph/graph.h"

namespace soybean {
namespace {

/// Whether a forward node would give the same values later. It would not if it reads a statistic that moves in a pass.
bool can_repeat(const Graph& graph, const Node& node) {
  const auto moves = [&](int input) {
    const auto own = graph.parameter_groups().find(input);
    return own != graph.parameter_groups().end() && !own->second.nodes.empty() && !graph.tensor(input).learned;
  };
  return !node.backward && node.parameter < 0 && std::ranges::none_of(node.inputs, moves);
}

}  // namespace

Graph Graph::recomputing(const std::set<int>& groups) const {
  Graph result = *this;
  result.nodes_.clear();
  for (Group& group : result.groups_) group.nodes.clear();
  for (auto& [id, own] : result.parameter_groups_) own.nodes.clear();

  // For each dropped value that has been computed again, the second one.
  std::map<int, int> twins;
  const auto is_awaited = [&](int id) {
    return tensors_[id].producer >= 0 && groups.contains(producer(id).group) && can_repeat(*this, producer(id)) &&
           !twins.contains(id);
  };
  for (const Node& next : nodes_) {
    // Each node here waits for the one after it.
    std::vector<const Node*> waiting = {&next};
    while (!waiting.empty()) {
      const bool repeats = waiting.size() > 1;
      const std::vector<int>& inputs = waiting.back()->inputs;
      if (const auto missing = std::ranges::find_if(inputs, is_awaited); next.backward && missing != inputs.end()) {
        waiting.push_back(&producer(*missing));
        continue;
      }
      Node node = *waiting.back();
      waiting.pop_back();
      node.backward = next.backward;
      node.repeats = node.repeats || repeats;
      for (int& input : node.inputs) input = node.backward && twins.contains(input) ? twins.at(input) : input;
      const auto number = static_cast<int>(result.nodes_.size());
      for (int& output : node.outputs) {
        if (repeats) {
          result.tensors_.push_back(tensors_[output]);
          const int first = std::exchange(output, static_cast<int>(result.tensors_.size()) - 1);
          twins[first] = output;
        }
        if (result.tensors_[output].kind == TensorKind::Value) result.tensors_[output].producer = number;
      }
      (node.parameter < 0 ? result.groups_[node.group].nodes : result.parameter_groups_.at(node.parameter).nodes)
          .push_back(number);
      result.nodes_.push_back(std::move(node));
    }
  }
  return result;
}

void Graph::sum_where_written(int node) {
  Node& sum = nodes_[node];
  const Access access = written_access(sum.inputs.front());
  std::erase(groups_[sum.group].nodes, node);
  sum.group = producer(sum.inputs.front()).group;
  groups_[sum.group].nodes.push_back(node);
  sum.signature.on_partials();
  sum.binding = {{access, access}, {access}, {}, access.type};
  for (const DimAccess& dim : access.dims) sum.binding.indices.push_back(dim.index);
}

}  // namespace soybean
