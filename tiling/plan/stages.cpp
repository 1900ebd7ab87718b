#include "tiling/plan/stages.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>
#include <span>

#include "tiling/plan/lives.h"

namespace soybean {
namespace {

/// For a plan that has no machine: kernels take as long as their FLOPs, and sending a byte as long as a thousand FLOPs.
Processor plain_processor() { return {DeviceKind::Gpu, 1, 1e30}; }
constexpr double kPlainBandwidth = 0.001;

/// An amount that each group has, and each stage's capacity for it.
struct Load {
  std::vector<double> before = {0};
  std::vector<double> capacities;
  /// Likewise, how many groups would give a stage any work.
  std::vector<int> working = {0};
  /// The share of a stage's transfers that its kernels do not hide.
  double exposure = 0.5;

  void add(double amount, bool works) {
    before.push_back(before.back() + amount);
    working.push_back(working.back() + (works ? 1 : 0));
  }
  bool allows(int first, int end) const {
    return working[end] > working[first] || working.back() < std::ssize(capacities);
  }
  double even() const {
    return std::max(before.back(), 1e-30) / std::accumulate(capacities.begin(), capacities.end(), 0.0);
  }
  double of(int first, int end, size_t stage) const { return (before[end] - before[first]) / capacities[stage]; }
};

/// The end of each stage's run of groups. `sends` has the bytes of a cut after each group, and `bandwidths` that of the
/// link before each stage and after the last. It minimises the sum of the
/// stages' loads to the eighth power, which is nearly their maximum, but has no ties. Empty if they lack the room.
std::vector<int> balance(const Load& load, const std::vector<double>& sends, const std::vector<double>& bandwidths,
                         const HasRoom& has_room) {
  const auto groups = static_cast<int>(sends.size());
  const double even = load.even();
  const std::vector<double>& speeds = load.capacities;
  const auto send_at = [&](int end) { return end == 0 || end == groups ? 0 : sends[end - 1]; };

  std::vector<double> least(groups + 1, std::numeric_limits<double>::infinity());
  least[0] = 0;
  std::vector<std::vector<int>> starts;
  for (size_t stage = 0; stage < speeds.size(); ++stage) {
    std::vector<double> next = least;
    std::vector<int>& start = starts.emplace_back(groups + 1);
    const auto cost = [&](double seconds) {
      const double square = seconds * seconds / (even * even);
      return speeds[stage] * square * square * square * square;
    };
    for (int end = 0; end <= groups; ++end) {
      start[end] = end;
      if (!load.allows(end, end)) next[end] = std::numeric_limits<double>::infinity();
      for (int first = end - 1; first >= 0; --first) {
        const double kernels = load.of(first, end, stage);
        if (cost(kernels) >= next[end] || (has_room && !has_room(static_cast<int>(stage), {first, end}))) break;
        // Most of a transfer is hidden behind kernels of other micro-batches, so a stage is never left out for one.
        const double sending = send_at(first) / bandwidths[stage] + send_at(end) / bandwidths[stage + 1];
        // Where room decides the ends, they might otherwise fall on values that the links cannot carry in a step's
        // time.
        const double carrying = has_room ? sending / 2 : 0;
        const double total = least[first] + cost(std::max(kernels + std::min(sending, even) * load.exposure, carrying));
        if (total >= next[end] || !load.allows(first, end)) continue;
        next[end] = total;
        start[end] = first;
      }
    }
    least = std::move(next);
  }
  if (has_room && std::isinf(least.back())) return {};
  std::vector<int> ends(speeds.size(), groups);
  for (size_t stage = speeds.size() - 1; stage > 0; --stage) ends[stage - 1] = starts[stage][ends[stage]];
  return ends;
}

/// What the forward pass does with parameters.
struct ForwardReaders {
  /// By parameter.
  std::map<int, std::set<int>> readers;
  int last_product = -1;
  int groups = 0;

  explicit ForwardReaders(const Graph& graph) {
    for (const Node& node : graph.nodes()) {
      if (node.backward || node.parameter >= 0) continue;
      for (const int input : node.inputs) {
        if (graph.tensor(input).kind == TensorKind::Parameter) readers[input].insert(node.group);
      }
      if (node.signature.is_product()) last_product = node.group;
      groups = std::max(groups, node.group + 1);
    }
  }
};

double parameters_of(const Graph& graph, int group) {
  double elements = 0;
  for (const int id : graph.groups()[group].parameters) elements += static_cast<double>(volume(graph.tensor(id).shape));
  return elements;
}

std::vector<double> capacities_of(const Graph& graph, const Plan& plan, const Cuts& cuts, std::span<const int> order,
                                  Balance by, double stagger) {
  const bool by_speeds = by != Balance::Parameters && plan.machine && !plan.machine->each.empty();
  const std::vector<double> speeds = by_speeds ? speeds_of_sides(graph, plan, cuts.size()) : std::vector<double>();
  const Shares& shares = by == Balance::Parameters ? plan.state_shares : plan.shares;
  std::vector<double> all;
  for (const int side : order) {
    double capacity = by_speeds ? speeds[side] : 1;
    for (int cut = 0; cut < std::ssize(cuts) && !by_speeds; ++cut)
      capacity *= cuts[cut] * fraction_of(coordinate(cuts, side, cut), cuts, shares, cut);
    all.push_back(capacity * std::pow(1 - stagger, all.size()));
  }
  return all;
}

}  // namespace

double group_seconds(const Graph& graph, int group, const Processor& processor) {
  const std::vector<Range> ranges = index_ranges(graph.groups()[group].indices, {}, {}, 0);
  double seconds = 0;
  for (const int id : graph.groups()[group].nodes) {
    const Node& node = graph.nodes()[id];
    seconds += processor.seconds(node.op->work(graph.tile(node, ranges), node.flops(ranges), processor.kind));
  }
  return seconds;
}

double pass_seconds(const Graph& graph, const Processor& processor) {
  double seconds = 0;
  for (int group = 0; group < std::ssize(graph.groups()); ++group) seconds += group_seconds(graph, group, processor);
  return seconds;
}

std::vector<double> speeds_of_sides(const Graph& graph, const Plan& plan, size_t cuts) {
  const int width = cut_stride(plan.cuts, static_cast<int>(cuts) - 1);
  std::vector<double> speeds(plan.devices_used() / width, std::numeric_limits<double>::infinity());
  std::map<std::pair<double, double>, double> known;
  for (int device = 0; device < plan.devices_used(); ++device) {
    const Processor& own = plan.machine.value().of(device);
    const auto [seconds, is_new] = known.try_emplace({own.rate(), own.memory_bandwidth});
    if (is_new) seconds->second = pass_seconds(graph, own);
    double share = 1;
    for (size_t cut = cuts; cut < plan.cuts.size(); ++cut)
      share *= fraction_of(coordinate(plan.cuts, device, static_cast<int>(cut)), plan.cuts, plan.shares, cut);
    speeds[device / width] = std::min(speeds[device / width], 1 / std::max(share * seconds->second, 1e-30));
  }
  const double fastest = std::ranges::max(speeds);
  for (double& speed : speeds) speed /= fastest;
  return speeds;
}

bool place_stages(const Graph& graph, const Staging& staging, Plan& plan, const HasRoom& has_room) {
  if (staging.cuts == 0) return true;
  const Cuts cuts(plan.cuts.begin(), plan.cuts.begin() + static_cast<int>(staging.cuts));
  const std::set<int>& spread = staging.spread;
  const ForwardLives lives(graph);
  const auto forward = static_cast<int>(lives.crossing.size());
  const int count = std::min(device_count(cuts), forward);
  const Processor processor = plan.machine ? plan.machine->processor : plain_processor();
  const bool by_time = staging.by != Balance::Parameters;
  std::vector<int> order = staging.order;
  order.resize(count);
  if (staging.order.empty()) std::iota(order.begin(), order.end(), 0);

  const double stagger = staging.staggered_for > 0 ? 1 / static_cast<double>(std::max(staging.staggered_for, 2)) : 0;
  Load load{.capacities = capacities_of(graph, plan, cuts, order, staging.by, stagger)};
  // Stages that run well ahead wait only for the first micro-batch's transfers and the last one's.
  if (stagger > 0) load.exposure = stagger;
  std::vector<double> sends;
  for (int group = 0; group < forward; ++group) {
    const Group& own = graph.groups()[group];
    const bool stays = spread.contains(group) || staging.with_last.contains(group);
    load.add(stays     ? 0
             : by_time ? group_seconds(graph, group, processor)
                       : parameters_of(graph, group),
             !stays && !own.indices.is_replicated() && !graph.nodes()[own.nodes[0]].signature.outputs()[0].alias);
    sends.push_back(2 * lives.crossing[group]);
  }
  // Parameters are counted in elements, beside which a transfer only breaks ties.
  std::vector<double> bandwidths(count + 1, by_time ? kPlainBandwidth : 2000);
  const int width = plan.devices_used() / device_count(cuts);
  for (int stage = 1; stage < count && by_time && plan.machine; ++stage) {
    const Crossing& crossing = plan.machine->between(plan.cuts, order[stage - 1] * width, order[stage] * width);
    bandwidths[stage] = crossing.bandwidth * std::max(crossing.sharers / width, 1);
  }
  const std::vector<int> ends = balance(load, sends, bandwidths, has_room);
  if (ends.empty()) return false;

  std::vector<int> stages(graph.groups().size(), -1);
  for (int group = 0; group < forward; ++group)
    stages[group] = static_cast<int>(std::ranges::upper_bound(ends, group) - ends.begin());
  for (const int group : staging.with_last) stages[group] = count - 1;
  // A sum of gradients that has a group of its own goes with its first term.
  for (const Node& node : graph.nodes()) {
    if (stages[node.group] >= 0) continue;
    const bool is_computed = graph.tensor(node.inputs.front()).producer >= 0;
    stages[node.group] = is_computed ? stages[graph.producer(node.inputs.front()).group] : 0;
  }
  for (int group = 0; group < std::ssize(stages); ++group) {
    if (spread.contains(group) || graph.groups()[group].indices.is_replicated()) continue;
    for (int cut = 0; cut < std::ssize(cuts); ++cut)
      plan.splits[group][cut] = placed_on(coordinate(cuts, order[stages[group]], cut));
  }
  return true;
}

std::set<int> spreadable_groups(const Graph& graph, int stages) {
  const ForwardReaders forward(graph);
  double total = 0;
  for (int group = 0; group < forward.groups; ++group) total += group_seconds(graph, group, plain_processor());

  std::set<int> spread;
  for (const auto& [parameter, groups] : forward.readers) {
    if (groups.size() > 1) spread.insert(groups.begin(), groups.end());
  }
  const int last = forward.last_product;
  if (last >= 0 && (spread.contains(last) || 2 * stages * group_seconds(graph, last, plain_processor()) > total)) {
    for (int group = last; group < forward.groups; ++group) spread.insert(group);
  }
  return spread;
}

std::set<int> groups_tied_to_last_product(const Graph& graph) {
  const ForwardReaders forward(graph);
  std::set<int> tied;
  for (const auto& [parameter, groups] : forward.readers) {
    if (groups.contains(forward.last_product)) tied.insert(groups.begin(), groups.find(forward.last_product));
  }
  // The balance does not count them, so they must be mere look-ups.
  const auto flops_of = [&](int group) { return group_seconds(graph, group, plain_processor()); };
  std::erase_if(tied, [&](int group) { return 100 * flops_of(group) > flops_of(forward.last_product); });
  return tied;
}

}  // namespace soybean
