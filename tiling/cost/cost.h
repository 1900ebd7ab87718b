#pragma once

#include <map>
#include <optional>
#include <tuple>
#include <vector>

#include "tiling/cost/group_memory.h"
#include "tiling/cost/traffic.h"
#include "tiling/plan/machine.h"

namespace soybean {

/// Splits that are fixed, by group.
using Pins = std::map<int, Split>;

/// Overlap and peak memory are not sums over groups, so the search tries several guesses at what they are worth.
struct CostWeights {
  /// The share of the time of parameters' transfers that kernels do not hide.
  double update_exposure = 1;
  /// The cost of each byte that a device holds.
  double memory_price = 0;
};

/// Two groups that trade tensors.
struct Edge {
  int earlier = 0;
  int later = 0;
};

/// What the search minimises: the sum of each group's own cost and each edge's. The graphs must outlive it. It caches
/// what it computes, so one thread uses it at a time.
///
/// Groups and edges that are alike, as in repeated blocks, are costed once. A tied weight joins its first reader to
/// each of the others, as a branch does.
///
/// Each call takes the cuts to count, which may be just the first few of the plan's.
class PlanCost {
 public:
  /// Costs are seconds on `machine`, or bytes sent if there is none.
  /// Every micro-batch is taken to be as large as the largest. `skeleton` has all of a plan but the splits to be
  /// chosen: any that it has are there only to say where groups are placed. A placed group counts by its stage's share.
  explicit PlanCost(const Workload& step, Plan skeleton = {}, std::optional<Machine> machine = {}, Pins pins = {});
  PlanCost(const PlanCost&) = delete;
  PlanCost& operator=(const PlanCost&) = delete;
  ~PlanCost() = default;

  const Graph& graph() const { return graph_; }
  /// Where a group is placed at a cut, or else its first index.
  int starting_entry(int group, size_t cut) const {
    return !skeleton_.splits.empty() && is_placed(skeleton_.splits[group][cut]) ? skeleton_.splits[group][cut] : 0;
  }
  const Pins& pins() const { return pins_; }
  const std::vector<Edge>& edges() const { return edges_; }
  void set_weights(CostWeights weights) {
    weights_ = weights;
    if (weights.memory_price > 0 && !memory_) memory_.emplace(graph_, skeleton_);
    owns_.clear();
  }

  /// One cost per split.
  const std::vector<double>& own(int group, const std::vector<Split>& splits, const Cuts& cuts) const;
  /// The cost of `before[i]` in the edge's earlier group with `splits[j]` in its later, at `i * splits.size() + j`.
  const std::vector<double>& link(int edge, const std::vector<Split>& before, const std::vector<Split>& splits,
                                  const Cuts& cuts) const;
  /// Each group's own cost, and that of its edges to earlier ones.
  std::vector<double> by_group(const Plan& plan) const;
  double total(const Plan& plan) const;
  /// The first edge whose indices and flows are the same as this one's, so that their costs are too.
  int first_like(int edge) const { return first_like_[edge]; }

 private:
  /// Flows between the same two accesses, as an activation's and its gradient's are, cost the same.
  struct Term {
    Flow flow;
    /// Whether that goes from the earlier group to the later.
    bool forward;
    /// How many of them a step has.
    int flows;
    /// Likewise if both groups have the same tiles. Stages then keep copies of a tied weight, which meet once a step if
    /// it trains, and else never.
    int flows_if_alike;

    const Access& earlier() const { return forward ? *flow.written : *flow.read; }
    const Access& later() const { return forward ? *flow.read : *flow.written; }
    bool costs_as(const Term& other) const;
  };
  /// A layout as seen at the end of each run of cuts that cost the same to cross.
  using Views = std::vector<Tiling>;

  void add_terms();
  void find_like_groups();
  bool groups_alike(int a, int b) const;
  bool links_alike(int a, int b) const;
  static bool terms_alike(const std::vector<Term>& a, const std::vector<Term>& b);
  Views views(int group, const Access& access, const Split& split, const Cuts& cuts) const;
  /// Among unlike machines, the link between two stages of the first cut, which may be faster than that cut's slowest.
  const Crossing* link_between(const Split& a, const Split& b) const;
  double flow_cost(const Term& term, const Views& earlier, const Views& later, const Crossing* link = nullptr) const;
  double kernel_seconds(int group, const Split& split, const Cuts& cuts) const;
  double seconds_on(const Processor& processor, int group, const Split& split, const Cuts& cuts, int device) const;

  Plan skeleton_;
  RunGraph run_graph_;
  const Graph& graph_;
  int microbatches_;
  int devices_;
  std::optional<Machine> machine_;
  Pins pins_;
  Ownership ownership_;
  CostWeights weights_;
  /// Made once memory has a price.
  std::optional<GroupMemory> memory_;
  /// By group.
  std::vector<std::vector<Term>> own_terms_;
  std::vector<int> first_like_group_;
  /// By edge.
  std::vector<Edge> edges_;
  std::vector<std::vector<Term>> link_terms_;
  std::vector<int> first_like_;
  /// Deep models repeat their layers, and searches revisit splits.
  mutable std::map<std::tuple<int, Cuts, std::vector<Split>>, std::vector<double>> owns_;
  mutable std::map<std::tuple<int, Cuts, std::vector<Split>, std::vector<Split>>, std::vector<double>> links_;
};

}  // namespace soybean
