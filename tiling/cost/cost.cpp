#include "tiling/cost/cost.h"

#include <numeric>

#include "engine/core/error.h"
#include "tiling/cost/footprint.h"
#include "tiling/lower/bucket.h"

namespace soybean {

bool PlanCost::Term::costs_as(const Term& other) const {
  return earlier() == other.earlier() && later() == other.later() && flow.kind == other.flow.kind &&
         flow.element_bytes == other.flow.element_bytes && (flow.kind == Flow::Kind::Value || forward == other.forward);
}

PlanCost::PlanCost(const Workload& step, const Cuts& cuts, std::optional<Machine> machine, Pins pins, Alike alike)
    : graph_(*step.graph),
      microbatches_(step.microbatches()),
      devices_(device_count(cuts)),
      machine_(std::move(machine)),
      pins_(std::move(pins)),
      alike_(std::move(alike)),
      own_terms_(graph_.groups().size()) {
  std::map<std::pair<int, int>, size_t> numbers;
  for (const Flow& flow : find_flows(graph_)) {
    const auto [earlier, later] = std::minmax(flow.from_group, flow.to_group);
    if (earlier != later && numbers.try_emplace({earlier, later}, edges_.size()).second) {
      edges_.push_back({earlier, later});
      link_terms_.emplace_back();
    }
    const Term term{flow, flow.from_group == earlier, flow.every_pass ? microbatches_ : 1};
    std::vector<Term>& terms = earlier == later ? own_terms_[later] : link_terms_[numbers[{earlier, later}]];
    const auto twin = std::find_if(terms.begin(), terms.end(), [&](const Term& other) { return other.costs_as(term); });
    if (twin == terms.end()) {
      terms.push_back(term);
    } else {
      twin->flows += term.flows;
    }
  }
  for (int edge = 0; edge < std::ssize(edges_); ++edge) {
    int like = 0;
    while (like < edge && (first_like_[like] != like || !links_alike(like, edge))) ++like;
    first_like_.push_back(like);
  }
}

bool PlanCost::links_alike(int a, int b) const {
  const std::vector<Group>& groups = graph_.groups();
  return groups[edges_[a].later].indices == groups[edges_[b].later].indices &&
         groups[edges_[a].earlier].indices == groups[edges_[b].earlier].indices &&
         std::equal(link_terms_[a].begin(), link_terms_[a].end(), link_terms_[b].begin(), link_terms_[b].end(),
                    [](const Term& x, const Term& y) { return x.costs_as(y) && x.flows == y.flows; });
}

PlanCost::Views PlanCost::views(int group, const Access& access, const Split& split, const Cuts& cuts) const {
  Views result;
  for (int end = 1; end <= std::ssize(cuts); ++end) {
    if (end < std::ssize(cuts) && (!machine_ || machine_->crossings[end] == machine_->crossings[end - 1])) continue;
    result.emplace_back(graph_.groups()[group].indices, access, split, Cuts(cuts.begin(), cuts.begin() + end));
  }
  return result;
}

double PlanCost::flow_cost(const Term& term, const Views& earlier, const Views& later) const {
  if (earlier.empty()) return 0;
  const Views& a = term.forward ? earlier : later;
  const Views& b = term.forward ? later : earlier;
  const bool is_update = term.flow.kind == Flow::Kind::Update;
  // Small parameters share their bucket's rounds.
  const int64_t tile = a.back().held() / devices_;
  const double latency_share =
      is_update && tile <= kSmallTileElements ? static_cast<double>(tile) / kBucketElements : 1;
  double cost = 0;
  int64_t moved = 0;
  for (size_t level = 0; level < a.size(); ++level) {
    const int64_t slower = std::exchange(moved, term.flow.bytes(a[level], b[level], a.back(), b.back(), alike_));
    const auto bytes = static_cast<double>(moved - slower);
    if (!machine_ || bytes == 0) {
      cost += bytes;
      continue;
    }
    // A tier takes one round to sum addends and one to spread copies. For a value that is copied as it was summed,
    // those are one all-reduce.
    const int first = level == 0 ? 0 : a[level - 1].cut_count();
    const bool both = a[level].is_unsplit_from(first) && b[level].is_unsplit_from(first);
    const bool all_reduce = !is_update && level == 0 && a.back().same_elements(b.back());
    const int rounds = both && !all_reduce ? 2 : 1;
    const Crossing& crossing = machine_->crossings[first];
    cost += rounds * crossing.latency * latency_share + bytes / devices_ / crossing.bandwidth;
  }
  if (!machine_ || moved == 0) return cost;
  if (is_update) return cost * weights_.update_exposure;
  // An activation is also packed and unpacked, which reads and writes about a tile on each side.
  const auto held = static_cast<double>((a.back().held() + b.back().held()) * term.flow.element_bytes);
  return cost + machine_->processor.seconds({0, held / devices_});
}

double PlanCost::kernel_seconds(int group, const Split& split, const Cuts& cuts) const {
  const Group& info = graph_.groups()[group];
  const Processor& processor = machine_->processor;
  // The first device has the largest share of every index, and the others wait for it.
  const std::vector<Range> ranges = index_ranges(info.indices, split, cuts, 0);
  double seconds = 0;
  for (const int id : info.nodes) {
    const Node& node = graph_.nodes()[id];
    seconds += processor.seconds(node.op->work(graph_.tile(node, ranges), node.flops(ranges), processor.kind));
  }
  seconds *= microbatches_;
  for (const int parameter : info.parameters) {
    const ParameterGroup& own = graph_.parameter_groups().at(parameter);
    const int64_t tile = own.access.box(ranges).volume();
    for (const int id : own.nodes) {
      const Node& node = graph_.nodes()[id];
      const bool on_addends = node.signature.runs_on_addends();
      const Box elements = {{0, on_addends ? tile : divide_up(tile, count_copies(own.access, split, cuts))}};
      seconds += (on_addends ? microbatches_ : 1) *
                 processor.seconds(node.op->work(graph_.tile(node, elements), 0, processor.kind));
    }
  }

  // Cuts not yet counted will share this work out further.
  return seconds * device_count(cuts) / devices_;
}

std::vector<double> PlanCost::own(int group, const std::vector<Split>& splits, const Cuts& cuts) const {
  std::vector<double> costs;
  for (const Split& split : splits) {
    double cost = machine_ ? kernel_seconds(group, split, cuts) : 0;
    for (const Term& term : own_terms_[group]) {
      const auto lacks = [&](int index) { return term.earlier().dim_of(index) < 0; };
      const bool same = term.earlier() == term.later();
      if (same && std::none_of(split.begin(), split.begin() + std::ssize(cuts), lacks) && !term.earlier().has_window())
        continue;
      const Views written = views(group, term.earlier(), split, cuts);
      cost += term.flows * flow_cost(term, written, same ? written : views(group, term.later(), split, cuts));
    }
    if (weights_.memory_price > 0)
      cost += weights_.memory_price * static_cast<double>(group_bytes(graph_, group, split, cuts));
    costs.push_back(cost);
  }
  return costs;
}

const std::vector<double>& PlanCost::link(int edge, const std::vector<Split>& before, const std::vector<Split>& splits,
                                          const Cuts& cuts) const {
  std::vector<double>& costs = links_[{first_like_[edge], cuts, before, splits}];
  if (!costs.empty()) return costs;
  costs.resize(before.size() * splits.size());
  for (const Term& term : link_terms_[edge]) {
    std::vector<Views> later;
    later.reserve(splits.size());
    for (const Split& split : splits) later.push_back(views(edges_[edge].later, term.later(), split, cuts));
    for (size_t i = 0; i < before.size(); ++i) {
      const Views earlier = views(edges_[edge].earlier, term.earlier(), before[i], cuts);
      for (size_t j = 0; j < later.size(); ++j)
        costs[i * later.size() + j] += term.flows * flow_cost(term, earlier, later[j]);
    }
  }
  return costs;
}

std::vector<double> PlanCost::by_group(const Plan& plan) const {
  std::vector<double> costs;
  for (int group = 0; group < std::ssize(plan.splits); ++group)
    costs.push_back(own(group, {plan.splits[group]}, plan.cuts).front());
  for (int edge = 0; edge < std::ssize(edges_); ++edge) {
    costs[edges_[edge].later] +=
        link(edge, {plan.splits[edges_[edge].earlier]}, {plan.splits[edges_[edge].later]}, plan.cuts).front();
  }
  return costs;
}

double PlanCost::total(const Plan& plan) const {
  const std::vector<double> costs = by_group(plan);
  return std::accumulate(costs.begin(), costs.end(), 0.0);
}

}  // namespace soybean
