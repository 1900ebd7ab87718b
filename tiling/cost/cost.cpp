#include "tiling/cost/cost.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "engine/core/error.h"
#include "tiling/lower/bucket.h"

namespace soybean {

bool PlanCost::Term::costs_as(const Term& other) const {
  return earlier() == other.earlier() && later() == other.later() && flow.kind == other.flow.kind &&
         flow.overlaps == other.flow.overlaps && flow.element_bytes == other.flow.element_bytes &&
         (flow.kind == Flow::Kind::Value || forward == other.forward);
}

PlanCost::PlanCost(const Workload& step, Plan skeleton, std::optional<Machine> machine, Pins pins)
    : skeleton_(std::move(skeleton)),
      run_graph_(*step.graph, skeleton_),
      graph_(*run_graph_),
      microbatches_(step.microbatches()),
      devices_(skeleton_.devices_used()),
      machine_(std::move(machine)),
      pins_(std::move(pins)),
      ownership_(skeleton_.ownership()),
      own_terms_(graph_.groups().size()) {
  add_terms();
  find_like_groups();
}

void PlanCost::add_terms() {
  std::map<std::pair<int, int>, size_t> numbers;
  for (const Flow& flow : find_flows(graph_, {graph_, skeleton_})) {
    const auto [earlier, later] = std::minmax(flow.from_group, flow.to_group);
    if (earlier != later && numbers.try_emplace({earlier, later}, edges_.size()).second) {
      edges_.push_back({earlier, later});
      link_terms_.emplace_back();
    }
    const int count = flow.every_pass ? microbatches_ : 1;
    const bool may_mirror = flow.kind == Flow::Kind::Tied && !skeleton_.splits.empty() &&
                            placement_of(skeleton_.splits[earlier]) != placement_of(skeleton_.splits[later]);
    const Term term{flow, flow.from_group == earlier, count,
                    may_mirror ? static_cast<int>(!graph_.parameter_groups().at(flow.tensor).nodes.empty()) : count};
    std::vector<Term>& terms = earlier == later ? own_terms_[later] : link_terms_[numbers[{earlier, later}]];
    const auto twin = std::find_if(terms.begin(), terms.end(), [&](const Term& other) { return other.costs_as(term); });
    if (twin == terms.end()) {
      terms.push_back(term);
    } else {
      twin->flows += term.flows;
      twin->flows_if_alike += term.flows_if_alike;
    }
  }
}

void PlanCost::find_like_groups() {
  // Only those that have the same extents can be alike, so only those are compared.
  using Extents = std::vector<int64_t>;
  const auto first_among = [](std::vector<int>& firsts, int number, auto alike) {
    const auto found = std::ranges::find_if(firsts, [&](int first) { return alike(first, number); });
    return found != firsts.end() ? *found : firsts.emplace_back(number);
  };
  std::vector<Extents> extents;
  std::map<Extents, std::vector<int>> groups;
  for (const Group& group : graph_.groups()) {
    Extents& own = extents.emplace_back();
    for (int index = 0; index < group.indices.size(); ++index) own.push_back(group.indices[index].extent);
    first_like_group_.push_back(first_among(groups[own], static_cast<int>(extents.size()) - 1,
                                            [&](int a, int b) { return groups_alike(a, b); }));
  }
  std::map<std::pair<Extents, Extents>, std::vector<int>> links;
  for (const Edge& edge : edges_) {
    first_like_.push_back(first_among(links[{extents[edge.earlier], extents[edge.later]}],
                                      static_cast<int>(first_like_.size()),
                                      [&](int a, int b) { return links_alike(a, b); }));
  }
}

bool PlanCost::terms_alike(const std::vector<Term>& a, const std::vector<Term>& b) {
  return std::ranges::equal(a, b, [](const Term& x, const Term& y) {
    return x.costs_as(y) && x.flows == y.flows && x.flows_if_alike == y.flows_if_alike;
  });
}

bool PlanCost::groups_alike(int a, int b) const {
  const auto nodes_alike = [&](int x, int y) {
    const Node& first = graph_.nodes()[x];
    const Node& second = graph_.nodes()[y];
    const auto kind = [&](int id) { return graph_.tensor(id).kind; };
    return first.op->name() == second.op->name() && first.binding.inputs == second.binding.inputs &&
           first.binding.outputs == second.binding.outputs &&
           std::ranges::equal(first.inputs, second.inputs, {}, kind, kind);
  };
  const auto parameters_alike = [&](int x, int y) {
    return std::ranges::equal(graph_.parameter_groups().at(x).nodes, graph_.parameter_groups().at(y).nodes,
                              nodes_alike);
  };
  const Group& first = graph_.groups()[a];
  const Group& second = graph_.groups()[b];
  return first.indices == second.indices && skeleton_.sharded.contains(a) == skeleton_.sharded.contains(b) &&
         terms_alike(own_terms_[a], own_terms_[b]) && std::ranges::equal(first.nodes, second.nodes, nodes_alike) &&
         std::ranges::equal(first.parameters, second.parameters, parameters_alike);
}

bool PlanCost::links_alike(int a, int b) const {
  const std::vector<Group>& groups = graph_.groups();
  return groups[edges_[a].later].indices == groups[edges_[b].later].indices &&
         groups[edges_[a].earlier].indices == groups[edges_[b].earlier].indices &&
         terms_alike(link_terms_[a], link_terms_[b]);
}

PlanCost::Views PlanCost::views(int group, const Access& access, const Split& split, const Cuts& cuts) const {
  Views result;
  for (int end = 1; end <= std::ssize(cuts); ++end) {
    if (end < std::ssize(cuts) && (!machine_ || machine_->crossings[end] == machine_->crossings[end - 1])) continue;
    result.emplace_back(graph_.groups()[group].indices, access, split, Cuts(cuts.begin(), cuts.begin() + end),
                        skeleton_.shares);
  }
  return result;
}

const Crossing* PlanCost::link_between(const Split& a, const Split& b) const {
  if (!machine_ || machine_->sockets.empty() || a.empty() || !is_placed(a[0]) || !is_placed(b[0]) || a[0] == b[0])
    return nullptr;
  const int width = cut_stride(skeleton_.cuts, 0);
  return &machine_->between(skeleton_.cuts, side_placed(a[0]) * width, side_placed(b[0]) * width);
}

double PlanCost::flow_cost(const Term& term, const Views& earlier, const Views& later, const Crossing* link) const {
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
    const int64_t slower = std::exchange(moved, term.flow.bytes(a[level], b[level], a.back(), b.back(), ownership_));
    const auto bytes = static_cast<double>(moved - slower);
    if (!machine_ || bytes == 0) {
      cost += bytes;
      continue;
    }
    // A tier takes one round to sum partial sums and one to spread copies. For a value that is copied as it was summed,
    // those are one all-reduce.
    const int first = level == 0 ? 0 : a[level - 1].cut_count();
    const bool both =
        term.flow.kind != Flow::Kind::Shards && a[level].is_unsplit_from(first) && b[level].is_unsplit_from(first);
    const bool all_reduce = !is_update && level == 0 && a.back().same_elements(b.back());
    const int rounds = both && !all_reduce ? 2 : 1;
    const Crossing& crossing = first == 0 && link != nullptr ? *link : machine_->crossings[first];
    const double sending = bytes / devices_ / crossing.bandwidth;
    cost += rounds * machine_->transfer_seconds(crossing.latency * latency_share, sending / rounds);
  }
  if (!machine_ || moved == 0) return cost;
  if (term.flow.overlaps) return cost * weights_.update_exposure;
  // An activation is also packed and unpacked, which reads and writes about a tile on each side.
  const auto held = static_cast<double>((a.back().held() + b.back().held()) * term.flow.element_bytes);
  return cost + machine_->processor.seconds({0, held / devices_});
}

double PlanCost::kernel_seconds(int group, const Split& split, const Cuts& cuts) const {
  // The others wait for the slowest device. Among equal ones, that is the one with the largest share of every index.
  const auto counted = static_cast<int>(cuts.size());
  std::set<int> devices = {busiest_device(split, cuts, skeleton_.shares) * cut_stride(skeleton_.cuts, counted - 1)};
  for (int cut = 0; cut < std::ssize(skeleton_.cuts) && !machine_->each.empty(); ++cut) {
    if ((cut < counted && is_placed(split[cut])) || ratio_at(skeleton_.shares, cut).empty()) continue;
    for (const int device : std::set(devices)) {
      for (int side = 0; side < skeleton_.cuts[cut]; ++side)
        devices.insert(device + (side - coordinate(skeleton_.cuts, device, cut)) * cut_stride(skeleton_.cuts, cut));
    }
  }
  double slowest = 0;
  for (const int device : devices) {
    double seconds =
        seconds_on(machine_->of(device), group, split, cuts, device / cut_stride(skeleton_.cuts, counted - 1));
    // Cuts not yet counted will share this work out further, and stages take turns.
    for (int cut = 0; cut < std::ssize(skeleton_.cuts); ++cut) {
      if (cut >= counted || is_placed(split[cut]))
        seconds *= fraction_of(coordinate(skeleton_.cuts, device, cut), skeleton_.cuts, skeleton_.shares, cut);
    }
    slowest = std::max(slowest, seconds);
  }
  return slowest;
}

double PlanCost::seconds_on(const Processor& processor, int group, const Split& split, const Cuts& cuts,
                            int device) const {
  const Group& info = graph_.groups()[group];
  const std::vector<Range> ranges = index_ranges(info.indices, split, cuts, device, skeleton_.shares);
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
      const bool on_partials = node.signature.runs_on_partials();
      const Box elements = {{0, on_partials ? tile : divide_up(tile, count_copies(own.access, split, cuts))}};
      seconds += (on_partials ? microbatches_ : 1) *
                 processor.seconds(node.op->work(graph_.tile(node, elements), 0, processor.kind));
    }
  }
  return seconds;
}

const std::vector<double>& PlanCost::own(int group, const std::vector<Split>& splits, const Cuts& cuts) const {
  std::vector<double>& costs = owns_[{first_like_group_[group], cuts, splits}];
  if (!costs.empty()) return costs;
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
      cost += weights_.memory_price * static_cast<double>(memory_->bytes(group, split, cuts));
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
      for (size_t j = 0; j < later.size(); ++j) {
        const bool is_mirrored =
            term.flows_if_alike != term.flows && tiled_alike(term.earlier(), before[i], term.later(), splits[j]);
        costs[i * later.size() + j] += (is_mirrored ? term.flows_if_alike : term.flows) *
                                       flow_cost(term, earlier, later[j], link_between(before[i], splits[j]));
      }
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
