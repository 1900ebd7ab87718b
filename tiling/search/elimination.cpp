#include "tiling/search/elimination.h"

#include <algorithm>
#include <deque>
#include <functional>
#include <limits>
#include <set>
#include <tuple>
#include <utility>

namespace soybean {
namespace {

class Elimination {
 public:
  Elimination(std::vector<std::vector<double>> own, const std::vector<EdgeCosts>& edges)
      : own_(std::move(own)), edges_of_(own_.size()) {
    for (const EdgeCosts& edge : edges) add(edge);
  }

  /// Takes a node out, and returns the cost that this settles.
  double remove(const Removal& removal, size_t held) {
    const int node = removal.node;
    const std::vector<double>& own = own_[node];
    const std::vector<int>& others = removal.neighbours;
    std::vector<std::vector<double>> tables;
    for (const int other : others) tables.push_back(take_edges(other, node));
    if (removal.is_held()) {
      for (size_t k = 0; k < others.size(); ++k) {
        for (size_t i = 0; i < own_[others[k]].size(); ++i) own_[others[k]][i] += tables[k][i * own.size() + held];
      }
      return own[held];
    }
    if (others.empty()) return *std::min_element(own.begin(), own.end());
    std::vector<double> through(own.size());
    std::vector<double>* joint = others.size() == 2 ? &made_.emplace_back() : nullptr;
    for (size_t i = 0; i < own_[others[0]].size(); ++i) {
      if (joint == nullptr) {
        own_[others[0]][i] += least_sum(own, &tables[0][i * own.size()]);
        continue;
      }
      std::transform(own.begin(), own.end(), &tables[0][i * own.size()], through.begin(), std::plus<>());
      for (size_t k = 0; k < own_[others[1]].size(); ++k)
        joint->push_back(least_sum(through, &tables[1][k * own.size()]));
    }
    if (joint != nullptr) add({{others[0], others[1]}, *joint});
    return 0;
  }

  /// The best choice of a removed node, given those of the neighbours that it had then.
  size_t choose(int node, const std::vector<size_t>& choices) const {
    std::vector<double> costs = own_[node];
    for (const EdgeCosts& edge : edges_of_[node]) {
      for (size_t j = 0; j < costs.size(); ++j) costs[j] += cost_of(edge, node, j, choices[other_end(edge, node)]);
    }
    return std::min_element(costs.begin(), costs.end()) - costs.begin();
  }

 private:
  static int other_end(const EdgeCosts& edge, int node) { return edge.edge.earlier + edge.edge.later - node; }

  static double least_sum(const std::vector<double>& a, const double* b) {
    double least = std::numeric_limits<double>::infinity();
#pragma omp simd reduction(min : least)
    for (size_t j = 0; j < a.size(); ++j) least = std::min(least, a[j] + b[j]);
    return least;
  }

  double cost_of(const EdgeCosts& edge, int node, size_t choice, size_t others_choice) const {
    const size_t columns = own_[edge.edge.later].size();
    return edge.costs[node == edge.edge.later ? others_choice * columns + choice : choice * columns + others_choice];
  }

  void add(const EdgeCosts& edge) {
    edges_of_[edge.edge.earlier].push_back(edge);
    edges_of_[edge.edge.later].push_back(edge);
  }

  /// Takes the edges to `node` from `other`, and sums them with a row for each of the latter's choices.
  std::vector<double> take_edges(int other, int node) {
    const size_t columns = own_[node].size();
    std::vector<double> table(own_[other].size() * columns);
    std::erase_if(edges_of_[other], [&](const EdgeCosts& edge) {
      if (other_end(edge, other) != node) return false;
      for (size_t i = 0; i < own_[other].size(); ++i) {
        for (size_t j = 0; j < columns; ++j) table[i * columns + j] += cost_of(edge, node, j, i);
      }
      return true;
    });
    return table;
  }

  std::vector<std::vector<double>> own_;
  std::vector<std::vector<EdgeCosts>> edges_of_;
  std::deque<std::vector<double>> made_;
};

}  // namespace

std::vector<Removal> order_removals(const std::vector<Edge>& edges, const std::vector<size_t>& sizes, size_t turn) {
  std::vector<std::set<int>> neighbours(sizes.size());
  for (const Edge& edge : edges) {
    neighbours[edge.earlier].insert(edge.later);
    neighbours[edge.later].insert(edge.earlier);
  }
  // Of the nodes with two neighbours, those with the most choices go first, so that no table has them as a side.
  const auto rank = [&](int node) {
    const size_t degree = std::max<size_t>(neighbours[node].size(), 1);
    return std::tuple(degree, degree == 2 ? ~sizes[node] : 0, node);
  };
  std::set<decltype(rank(0))> left;
  for (int node = 0; node < std::ssize(sizes); ++node) left.insert(rank(node));
  std::vector<Removal> order;
  while (!left.empty()) {
    const bool stuck = std::get<0>(*left.begin()) > 2;
    const int node =
        std::get<2>(stuck ? *std::next(left.rbegin(), static_cast<int>(turn % left.size())) : *left.begin());
    const Removal& removal = order.emplace_back(Removal{node, {neighbours[node].begin(), neighbours[node].end()}});
    left.erase(rank(node));
    for (const int other : removal.neighbours) {
      left.erase(rank(other));
      neighbours[other].erase(node);
      if (removal.neighbours.size() == 2)
        neighbours[other].insert(removal.neighbours[0] + removal.neighbours[1] - other);
      left.insert(rank(other));
    }
  }
  return order;
}

Choices eliminate(const std::vector<Removal>& order, std::vector<std::vector<double>> own,
                  const std::vector<EdgeCosts>& edges, const std::vector<size_t>& held) {
  Elimination elimination(std::move(own), edges);
  Choices choices{held};
  for (const Removal& removal : order) choices.cost += elimination.remove(removal, held[removal.node]);
  for (size_t i = order.size(); i-- > 0;) {
    if (!order[i].is_held()) choices.of[order[i].node] = elimination.choose(order[i].node, choices.of);
  }
  return choices;
}

std::optional<Choices> eliminate_exactly(const std::vector<Removal>& order, const std::vector<std::vector<double>>& own,
                                         const std::vector<EdgeCosts>& edges, double most_work) {
  // Making a removal's tables takes about as long as this many sums, however small they are.
  constexpr double kSumsPerRemoval = 500;
  std::vector<int> held;
  double tries = 1;
  double work = 0;
  for (const Removal& removal : order) {
    const auto size = static_cast<double>(own[removal.node].size());
    double sums = removal.is_held() ? 0 : size;
    for (const int other : removal.neighbours) {
      const auto others = static_cast<double>(own[other].size());
      sums = removal.is_held() ? sums + size * others : sums * others;
    }
    work += kSumsPerRemoval + sums;
    if (!removal.is_held()) continue;
    held.push_back(removal.node);
    tries *= size;
  }
  if (!held.empty() && tries * work > most_work) return std::nullopt;

  std::optional<Choices> best;
  std::vector<size_t> choices(own.size());
  for (size_t number = 0; static_cast<double>(number) < tries; ++number) {
    size_t digits = number;
    for (const int node : held) choices[node] = std::exchange(digits, digits / own[node].size()) % own[node].size();
    Choices found = eliminate(order, own, edges, choices);
    if (!best || found.cost < best->cost) best = std::move(found);
  }
  return best;
}

}  // namespace soybean
