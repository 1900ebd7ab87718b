#pragma once

#include <optional>
#include <span>
#include <vector>

#include "tiling/cost/cost.h"

namespace soybean {

// Minimises a sum of costs on the nodes and edges of a graph, where each node makes one choice, by taking the nodes
// out one at a time. A node with at most two neighbours leaves a table of its best cost for each pair of their choices,
// which is a new edge between them. On a chain that is dynamic programming, and it empties any series-parallel graph.
// Where every node left has more, one is held at a given choice instead, and the result may not be the best.

struct Removal {
  int node = 0;
  /// The node's neighbours that have not been removed yet.
  std::vector<int> neighbours;

  bool is_held() const { return neighbours.size() > 2; }
};

/// The order in which to take the nodes out. `sizes` rank the nodes by their numbers of choices. Each `turn` holds
/// other nodes.
std::vector<Removal> order_removals(const std::vector<Edge>& edges, const std::vector<size_t>& sizes, size_t turn = 0);

/// The cost of choice i of the earlier node with choice j of the later, at `i * (the later's choices) + j`.
struct EdgeCosts {
  Edge edge;
  std::span<const double> costs;
};

struct Choices {
  std::vector<size_t> of;
  double cost = 0;
};

/// `own` has each node's cost of each choice, and `held` the choice of each node that the order holds.
Choices eliminate(const std::vector<Removal>& order, std::vector<std::vector<double>> own,
                  const std::vector<EdgeCosts>& edges, const std::vector<size_t>& held);

/// The best of `eliminate` over every choice of the nodes that are held, which is the best there is; or nothing if that
/// would take over `most_work` sums.
std::optional<Choices> eliminate_exactly(const std::vector<Removal>& order, const std::vector<std::vector<double>>& own,
                                         const std::vector<EdgeCosts>& edges, double most_work);

}  // namespace soybean
