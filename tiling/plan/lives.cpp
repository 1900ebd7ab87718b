#include "tiling/plan/lives.h"

#include <algorithm>
#include <numeric>

namespace soybean {

ForwardLives::ForwardLives(const Graph& graph) {
  std::vector<int> readers(graph.tensors().size(), -1);
  std::vector<bool> is_saved(readers.size());
  int groups = 0;
  for (const Node& node : graph.nodes()) {
    if (!node.backward) groups = std::max(groups, node.group + 1);
    for (const int input : node.inputs) {
      is_saved[input] = is_saved[input] || node.backward;
      if (!node.backward) readers[input] = std::max(readers[input], node.group);
    }
  }
  last_reader.resize(groups);
  std::iota(last_reader.begin(), last_reader.end(), 0);
  saved.resize(groups);
  crossing.resize(groups);
  for (const Node& node : graph.nodes()) {
    if (node.backward || node.parameter >= 0) continue;
    for (const int output : node.outputs) {
      const TensorInfo& info = graph.tensor(output);
      const auto bytes = static_cast<double>(volume(info.shape) * element_bytes(info.element));
      const int reader = std::max(readers[output], node.group);
      last_reader[node.group] = std::max(last_reader[node.group], reader);
      saved[node.group] += is_saved[output] ? bytes : 0;
      crossing[node.group] += bytes;
      crossing[reader] -= bytes;
    }
  }
  std::partial_sum(crossing.begin(), crossing.end(), crossing.begin());
}

}  // namespace soybean
