#include "tiling/cost/cost.h"

#include <numeric>

#include "engine/core/error.h"
#include "tiling/cost/footprint.h"
#include "tiling/lower/updates.h"

namespace soybean {

PlanCost::PlanCost(const Graph& graph, const Cuts& cuts, std::optional<Machine> machine, Pins pins)
    : graph_(graph),
      devices_(device_count(cuts)),
      machine_(std::move(machine)),
      pins_(std::move(pins)),
      own_terms_(graph.groups().size()) {
  std::map<std::pair<int, int>, size_t> numbers;
  for (const Flow& flow : find_flows(graph)) {
    const auto [earlier, later] = std::minmax(flow.from_group, flow.to_group);
    if (earlier != later && numbers.try_emplace({earlier, later}, edges_.size()).second) {
      edges_.push_back({earlier, later});
      link_terms_.emplace_back();
    }
    const bool forward = flow.from_group == earlier;
    const Term term{forward ? flow.written : flow.read, forward ? flow.read : flow.written, 1, flow.is_update};
    std::vector<Term>& terms = earlier == later ? own_terms_[later] : link_terms_[numbers[{earlier, later}]];
    const auto twin = std::find_if(terms.begin(), terms.end(), [&](const Term& other) {
      return other.same_accesses(term) && other.is_update == term.is_update;
    });
    if (twin == terms.end()) {
      terms.push_back(term);
    } else {
      ++twin->flows;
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
                    [](const Term& x, const Term& y) { return x.same_accesses(y) && x.flows == y.flows; });
}

PlanCost::Views PlanCost::views(int group, const Access& access, const Split& split, const Cuts& cuts) const {
  Views result;
  for (int end = 1; end <= std::ssize(cuts); ++end) {
    if (end < std::ssize(cuts) && (!machine_ || machine_->crossings[end] == machine_->crossings[end - 1])) continue;
    result.emplace_back(graph_.groups()[group].indices, access, split, Cuts(cuts.begin(), cuts.begin() + end));
  }
  return result;
}

double PlanCost::flow_cost(const Views& a, const Views& b, bool is_update) const {
  if (a.empty()) return 0;
  // Small parameters share their bucket's rounds.
  const int64_t tile = a.back().held() / devices_;
  const double latency_share =
      is_update && tile <= kSmallTileElements ? static_cast<double>(tile) / kBucketElements : 1;
  double cost = 0;
  int64_t moved = 0;
  for (size_t level = 0; level < a.size(); ++level) {
    const int64_t slower = std::exchange(moved, elements_moved(a[level], b[level]));
    const auto bytes = static_cast<double>((moved - slower) * kElementBytes);
    if (!machine_ || bytes == 0) {
      cost += bytes;
      continue;
    }
    // Each cut across which either side holds copies or addends takes a round of its own.
    const int first = level == 0 ? 0 : a[level - 1].cut_count();
    const int rounds = std::max(a[level].unsplit_cuts(first) + b[level].unsplit_cuts(first), 1);
    const Crossing& crossing = machine_->crossings[first];
    cost += rounds * crossing.latency * latency_share + bytes / devices_ / crossing.bandwidth;
  }
  if (!machine_ || moved == 0) return cost;
  if (is_update) return cost * weights_.update_exposure;
  // An activation is also packed and unpacked, which reads and writes about a tile on each side.
  const auto held = static_cast<double>((a.back().held() + b.back().held()) * kElementBytes);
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
  for (const int id : info.updates) {
    const Update& update = graph_.updates()[id];
    const Access& access = graph_.written_access(update.gradient);
    const Box slice = {{0, divide_up(access.box(ranges).volume(), count_copies(access, split, cuts))}};
    seconds += processor.seconds(update.op->work(graph_.tile(update, slice), 0, processor.kind));
  }
  // Cuts not yet counted will share this work out further.
  return seconds * device_count(cuts) / devices_;
}

std::vector<double> PlanCost::own(int group, const std::vector<Split>& splits, const Cuts& cuts) const {
  std::vector<double> costs;
  for (const Split& split : splits) {
    double cost = machine_ ? kernel_seconds(group, split, cuts) : 0;
    for (const Term& term : own_terms_[group]) {
      const auto lacks = [&](int index) { return term.earlier->dim_of(index) < 0; };
      const bool same = *term.earlier == *term.later;
      if (same && std::none_of(split.begin(), split.begin() + std::ssize(cuts), lacks) && !term.earlier->has_window())
        continue;
      const Views written = views(group, *term.earlier, split, cuts);
      cost += term.flows * flow_cost(written, same ? written : views(group, *term.later, split, cuts), term.is_update);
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
    for (const Split& split : splits) later.push_back(views(edges_[edge].later, *term.later, split, cuts));
    for (size_t i = 0; i < before.size(); ++i) {
      const Views earlier = views(edges_[edge].earlier, *term.earlier, before[i], cuts);
      for (size_t j = 0; j < later.size(); ++j)
        costs[i * later.size() + j] += term.flows * flow_cost(earlier, later[j], false);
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
