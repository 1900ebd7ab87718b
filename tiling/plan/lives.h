#pragma once

#include <vector>

#include "engine/graph/graph.h"

namespace soybean {

/// How long the values of a forward pass live, with an entry for each of its groups. Those come first in a graph.
struct ForwardLives {
  /// The last forward group that reads one of the group's values, or the group itself.
  std::vector<int> last_reader;
  /// The bytes of the group's values that the backward pass reads.
  std::vector<double> saved;
  /// The bytes that the group and those before it compute, and that later forward groups read.
  std::vector<double> crossing;

  explicit ForwardLives(const Graph& graph);
};

}  // namespace soybean
