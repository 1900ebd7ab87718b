#pragma once

#include <vector>

#include "engine/graph/graph.h"

namespace soybean {

/// How long the values of a forward pass live, with an entry for each of its groups. Those come first in a graph.
struct ForwardLives {
  /// The last forward group that reads one of its values, or itself.
  std::vector<int> last_reader;
  /// The bytes of its values that the backward pass reads.
  std::vector<double> saved;
  /// The bytes of the values of it, and of groups before it, that forward groups after it read.
  std::vector<double> crossing;

  explicit ForwardLives(const Graph& graph);
};

}  // namespace soybean
