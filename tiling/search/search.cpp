#include "tiling/search/search.h"

#include <cmath>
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

std::vector<Removal> removals_of(const PlanCost& cost, size_t turn = 0) {
  std::vector<size_t> sizes;
  for (const Group& group : cost.graph().groups())
    sizes.push_back(std::max<size_t>(group.indices.splittable().size(), 1));
  return order_removals(cost.edges(), sizes, turn);
}

bool holds_any(const std::vector<Removal>& order) {
  return std::any_of(order.begin(), order.end(), [](const Removal& removal) { return removal.is_held(); });
}

/// The best plan that differs from `held` only at the cuts marked `free`, and its cost. If the graph is far from
/// series-parallel it is the best of a few tries, each holding some groups as the one before left them.
std::pair<Plan, double> solve(const PlanCost& cost, const Plan& held, const std::vector<bool>& free) {
  constexpr size_t kTurns = 6;
  // In sums: a few hundredths of a second.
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
  if (std::optional<Choices> exact = eliminate_exactly(removals_of(cost), own, links, kMostWork)) {
    best = std::move(*exact);
  } else {
    for (size_t turn = 0; turn < kTurns; ++turn) best = eliminate(removals_of(cost, turn), own, links, best.of);
  }

  Plan plan = held;
  for (size_t group = 0; group < candidates.size(); ++group) plan.splits[group] = candidates[group][best.of[group]];
  return {plan, best.cost};
}

}  // namespace

Plan search_recursively(const PlanCost& cost, const Cuts& cuts) {
  Plan plan{{}, std::vector<Split>(cost.graph().groups().size())};
  for (const int factor : cuts) {
    plan.cuts.push_back(factor);
    for (int group = 0; group < std::ssize(plan.splits); ++group)
      plan.splits[group].push_back(cost.starting_entry(group, plan.cuts.size() - 1));
    std::vector<bool> free(plan.cuts.size());
    free.back() = true;
    plan = solve(cost, plan, free).first;
  }
  return plan;
}

Plan search_exactly(const PlanCost& cost, const Cuts& cuts) {
  Plan any{cuts, std::vector<Split>(cost.graph().groups().size())};
  for (int group = 0; group < std::ssize(any.splits); ++group) {
    for (size_t cut = 0; cut < cuts.size(); ++cut) any.splits[group].push_back(cost.starting_entry(group, cut));
  }
  return solve(cost, any, std::vector<bool>(cuts.size(), true)).first;
}

bool is_series_parallel(const PlanCost& cost) { return !holds_any(removals_of(cost)); }

double exact_search_work(const PlanCost& cost, const Cuts& cuts) {
  // Comparing a pair of tiles takes about as long as this many sums.
  constexpr double kSumsPerPair = 16;
  const auto splits = [&](int group) {
    return std::pow(cost.graph().groups()[group].indices.splittable().size(), cuts.size());
  };
  double work = 0;
  for (int edge = 0; edge < std::ssize(cost.edges()); ++edge) {
    work += splits(cost.edges()[edge].earlier) * splits(cost.edges()[edge].later) *
            (cost.first_like(edge) == edge ? device_count(cuts) : 1);
  }
  for (const Removal& removal : removals_of(cost)) {
    if (removal.neighbours.size() == 2)
      work += splits(removal.node) * splits(removal.neighbours[0]) * splits(removal.neighbours[1]) / kSumsPerPair;
  }
  return work;
}

Plan improve(const PlanCost& cost, Plan plan) {
  std::vector<std::vector<bool>> choices;
  for (size_t second = 0; second < plan.cuts.size(); ++second) {
    // Freeing a pair tries all that freeing either does, so a cut stands alone only where it is the only one.
    for (size_t first = 0; first < second || (first == 0 && plan.cuts.size() == 1); ++first) {
      std::vector<bool>& free = choices.emplace_back(plan.cuts.size());
      free[first] = free[second] = true;
    }
  }
  double least = cost.total(plan);
  for (size_t turn = 0, idle = 0; idle < choices.size(); ++turn) {
    auto [found, total] = solve(cost, plan, choices[turn % choices.size()]);
    const bool better = total < least * (1 - 1e-9);
    idle = better ? 1 : idle + 1;
    if (!better) continue;
    plan = std::move(found);
    least = total;
  }
  return plan;
}

}  // namespace soybean
