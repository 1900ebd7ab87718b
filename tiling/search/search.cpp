#include "tiling/search/search.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <limits>

#include "tiling/search/elimination.h"

namespace soybean {
namespace {

std::vector<Split> candidates_of(const PlanCost& cost, int group, const Plan& held, const std::vector<bool>& free) {
  if (const auto pin = cost.pins().find(group); pin != cost.pins().end()) {
    return {Split(pin->second.begin(), pin->second.begin() + std::ssize(held.cuts))};
  }
  std::vector<Split> splits = legal_splits(cost.graph().groups()[group].indices, held.cuts, held.splits[group], free);
  // A baseline, which may be the starting point, can leave tiles empty where no legal split does.
  if (splits.empty()) splits.push_back(held.splits[group]);
  return splits;
}

/// The orders in which a cost's groups are taken out, each found once.
class RemovalOrders {
 public:
  explicit RemovalOrders(const PlanCost& cost) : edges_(cost.edges()) {
    for (const Group& group : cost.graph().groups())
      sizes_.push_back(std::max<size_t>(group.indices.splittable().size(), 1));
  }

  const std::vector<Removal>& at(size_t turn) {
    while (orders_.size() <= turn) orders_.push_back(order_removals(edges_, sizes_, orders_.size()));
    return orders_[turn];
  }

 private:
  const std::vector<Edge>& edges_;
  std::vector<size_t> sizes_;
  std::deque<std::vector<Removal>> orders_;
};

/// About how many pairs of tiles are compared to solve `free` cuts together.
double work_of(const PlanCost& cost, const std::vector<Removal>& order, int devices, size_t free) {
  // Comparing a pair of tiles takes about as long as this many sums.
  constexpr double kSumsPerPair = 16;
  std::vector<double> splits;
  for (const Group& group : cost.graph().groups()) splits.push_back(std::pow(group.indices.splittable().size(), free));
  double work = 0;
  for (int edge = 0; edge < std::ssize(cost.edges()); ++edge)
    work += splits[cost.edges()[edge].earlier] * splits[cost.edges()[edge].later] *
            (cost.first_like(edge) == edge ? devices : 1);
  for (const Removal& removal : order) {
    if (removal.neighbours.size() == 2)
      work += splits[removal.node] * splits[removal.neighbours[0]] * splits[removal.neighbours[1]] / kSumsPerPair;
  }
  return work;
}

bool holds_any(const std::vector<Removal>& order) {
  return std::any_of(order.begin(), order.end(), [](const Removal& removal) { return removal.is_held(); });
}

/// The best plan that differs from `held` only at the cuts marked `free`, and its cost. If the graph is far from
/// series-parallel it is the best of a few tries, each holding some groups as the one before left them.
std::pair<Plan, double> solve(const PlanCost& cost, RemovalOrders& orders, const Plan& held,
                              const std::vector<bool>& free) {
  constexpr size_t kTurns = 6;
  // The work of trying every choice of the held groups is limited to this many sums: a few hundredths of a second.
  constexpr double kMostWork = 3e7;
  std::vector<std::vector<Split>> candidates;
  std::vector<std::vector<double>> own;
  Choices best;
  for (int group = 0; group < std::ssize(held.splits); ++group) {
    const std::vector<Split>& splits = candidates.emplace_back(candidates_of(cost, group, held, free));
    own.push_back(cost.own(group, splits, held.cuts));
    best.of.push_back((std::find(splits.begin(), splits.end(), held.splits[group]) - splits.begin()) % splits.size());
  }
  std::vector<EdgeCosts> links;
  for (const Edge& edge : cost.edges()) {
    links.push_back(
        {edge, cost.link(static_cast<int>(links.size()), candidates[edge.earlier], candidates[edge.later], held.cuts)});
  }
  if (std::optional<Choices> exact = eliminate_exactly(orders.at(0), own, links, kMostWork)) {
    best = std::move(*exact);
  } else {
    for (size_t turn = 0; turn < kTurns; ++turn) best = eliminate(orders.at(turn), own, links, best.of);
  }

  Plan plan = held;
  for (size_t group = 0; group < candidates.size(); ++group) plan.splits[group] = candidates[group][best.of[group]];
  return {plan, best.cost};
}

}  // namespace

Plan search_recursively(const PlanCost& cost, const Cuts& cuts) {
  RemovalOrders orders(cost);
  Plan plan{{}, std::vector<Split>(cost.graph().groups().size())};
  for (const int factor : cuts) {
    plan.cuts.push_back(factor);
    for (int group = 0; group < std::ssize(plan.splits); ++group)
      plan.splits[group].push_back(cost.starting_entry(group, plan.cuts.size() - 1));
    std::vector<bool> free(plan.cuts.size());
    free.back() = true;
    plan = solve(cost, orders, plan, free).first;
  }
  return plan;
}

Plan search_exactly(const PlanCost& cost, const Cuts& cuts) {
  Plan any{cuts, std::vector<Split>(cost.graph().groups().size())};
  for (int group = 0; group < std::ssize(any.splits); ++group) {
    for (size_t cut = 0; cut < cuts.size(); ++cut) any.splits[group].push_back(cost.starting_entry(group, cut));
  }
  RemovalOrders orders(cost);
  return solve(cost, orders, any, std::vector<bool>(cuts.size(), true)).first;
}

bool is_series_parallel(const PlanCost& cost) { return !holds_any(RemovalOrders(cost).at(0)); }

double exact_search_work(const PlanCost& cost, const Cuts& cuts) {
  return work_of(cost, RemovalOrders(cost).at(0), device_count(cuts), cuts.size());
}

Plan improve(const PlanCost& cost, Plan plan, double most_work) {
  RemovalOrders orders(cost);
  const auto solves = [&](size_t free) { return most_work / work_of(cost, orders.at(0), plan.devices_used(), free); };
  const size_t cuts = plan.cuts.size();
  std::vector<size_t> open;
  for (size_t cut = 0; cut < cuts; ++cut) {
    const auto is_fixed = [&](const Split& split) { return split[cut] < 0; };
    if (!std::ranges::all_of(plan.splits, is_fixed)) open.push_back(cut);
  }
  // Every pair; or if those are too many, neighbours; or else each cut alone. A pair tries all that either does.
  const auto count = static_cast<double>(open.size());
  const size_t reach = open.size() < 2 || solves(2) < count ? 0 : solves(2) < count * (count - 1) / 2 ? 1 : cuts;
  std::vector<std::vector<bool>> choices;
  for (size_t second = 0; second < open.size(); ++second) {
    for (size_t first = second - std::min(reach, second); first < second + (reach == 0 ? 1 : 0); ++first) {
      std::vector<bool>& free = choices.emplace_back(cuts);
      free[open[first]] = free[open[second]] = true;
    }
  }
  const double most_turns = 2 * solves(reach == 0 ? 1 : 2);
  double least = cost.total(plan);
  for (size_t turn = 0, idle = 0; idle < choices.size() && static_cast<double>(turn) < most_turns; ++turn) {
    auto [found, total] = solve(cost, orders, plan, choices[turn % choices.size()]);
    const bool better = total < least * (1 - 1e-9);
    idle = better ? 1 : idle + 1;
    if (!better) continue;
    plan = std::move(found);
    least = total;
  }
  return plan;
}

}  // namespace soybean
