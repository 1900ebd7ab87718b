#include "tiling/plan/stages.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>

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
/// stages' loads to the eighth power, which is nearly their maximum, but has no ties.
std::vector<int> balance(const Load& load, const std::vector<double>& sends, const std::vector<double>& bandwidths) {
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
        if (cost(kernels) >= next[end]) break;
        // Most of a transfer is hidden behind kernels of other micro-batches, so a stage is never left out for one.
        const double sending = send_at(first) / bandwidths[stage] + send_at(end) / bandwidths[stage + 1];
        const double total = least[first] + cost(kernels + std::min(sending, even) / 2);
        if (total >= next[end] || !load.allows(first, end)) continue;
        next[end] = total;
        start[end] = first;
      }
    }
    least = std::move(next);
  }
  std::vector<int> ends(speeds.size(), groups);
  for (size_t stage = speeds.size() - 1; stage > 0; --stage) ends[stage - 1] = starts[stage][ends[stage]];
  return ends;
}

double parameters_of(const Graph& graph, int group) {
  double elements = 0;
  for (const int id : graph.groups()[group].parameters) elements += static_cast<double>(volume(graph.tensor(id).shape));
  return elements;
}

/// Each stage's speed at the step's kernels beside the fastest's, which is that of its slowest device for its share.
std::vector<double> speeds_of_stages(const Graph& graph, const Plan& plan, size_t stage_cuts, int stages) {
  std::vector<double> speeds(stages, std::numeric_limits<double>::infinity());
  std::map<std::pair<double, double>, double> known;
  for (int device = 0; device < plan.devices_used(); ++device) {
    const Processor& own = plan.machine.value().of(device);
    const auto [seconds, is_new] = known.try_emplace({own.rate(), own.memory_bandwidth});
    for (int group = 0; is_new && group < std::ssize(graph.groups()); ++group)
      seconds->second += group_seconds(graph, group, own);
    double share = 1;
    for (size_t cut = stage_cuts; cut < plan.cuts.size(); ++cut)
      share *= fraction_of(coordinate(plan.cuts, device, static_cast<int>(cut)), plan.cuts, plan.shares, cut);
    const int stage = device / cut_stride(plan.cuts, static_cast<int>(stage_cuts) - 1);
    if (stage < stages) speeds[stage] = std::min(speeds[stage], 1 / std::max(share * seconds->second, 1e-30));
  }
  const double fastest = std::ranges::max(speeds);
  for (double& speed : speeds) speed /= fastest;
  return speeds;
}

std::vector<double> capacities_of(const Graph& graph, const Plan& plan, const Cuts& cuts, int stages, Balance by) {
  const bool by_speeds = by != Balance::Parameters && plan.machine && !plan.machine->each.empty();
  std::vector<double> all = by_speeds ? speeds_of_stages(graph, plan, cuts.size(), stages) : std::vector(stages, 1.0);
  const Shares& shares = by == Balance::Parameters ? plan.state_shares : plan.shares;
  const double stagger =
      by == Balance::Staggered ? 1 / static_cast<double>(std::max<int64_t>(plan.microbatches, 2)) : 0;
  for (int stage = 0; stage < stages; ++stage) {
    for (int cut = 0; cut < std::ssize(cuts) && !by_speeds; ++cut)
      all[stage] *= cuts[cut] * fraction_of(coordinate(cuts, stage, cut), cuts, shares, cut);
    all[stage] *= std::pow(1 - stagger, stage);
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

void place_stages(const Graph& graph, size_t stage_cuts, const std::set<int>& spread, Plan& plan, Balance by,
                  const std::vector<double>& weights) {
  if (stage_cuts == 0) return;
  const Cuts cuts(plan.cuts.begin(), plan.cuts.begin() + static_cast<int>(stage_cuts));
  const ForwardLives lives(graph);
  const auto forward = static_cast<int>(lives.crossing.size());
  const int count = std::min(device_count(cuts), forward);
  const Processor processor = plan.machine ? plan.machine->processor : plain_processor();
  const bool by_time = by != Balance::Parameters;

  Load load{.capacities = capacities_of(graph, plan, cuts, count, by)};
  for (int stage = 0; stage < std::min<int64_t>(count, std::ssize(weights)); ++stage)
    load.capacities[stage] *= weights[stage];
  std::vector<double> sends;
  for (int group = 0; group < forward; ++group) {
    const Group& own = graph.groups()[group];
    const bool stays = spread.contains(group);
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
    const Crossing& crossing = plan.machine->between(plan.cuts, (stage - 1) * width, stage * width);
    bandwidths[stage] = crossing.bandwidth * std::max(crossing.sharers / width, 1);
  }
  const std::vector<int> ends = balance(load, sends, bandwidths);

  std::vector<int> stages(graph.groups().size(), -1);
  for (int group = 0; group < forward; ++group)
    stages[group] = static_cast<int>(std::ranges::upper_bound(ends, group) - ends.begin());
  // A sum of gradients that has a group of its own goes with its first term.
  for (const Node& node : graph.nodes()) {
    if (stages[node.group] >= 0) continue;
    const bool is_computed = graph.tensor(node.inputs.front()).producer >= 0;
    stages[node.group] = is_computed ? stages[graph.producer(node.inputs.front()).group] : 0;
  }
  for (int group = 0; group < std::ssize(stages); ++group) {
    if (spread.contains(group) || graph.groups()[group].indices.is_replicated()) continue;
    for (int cut = 0; cut < std::ssize(cuts); ++cut)
      plan.splits[group][cut] = placed_on(coordinate(cuts, stages[group], cut));
  }
}

std::set<int> spreadable_groups(const Graph& graph, int stages) {
  std::map<int, std::set<int>> readers;
  double total = 0;
  int last_product = -1;
  int forward = 0;
  for (const Node& node : graph.nodes()) {
    if (node.backward || node.parameter >= 0) continue;
    for (const int input : node.inputs) {
      if (graph.tensor(input).kind == TensorKind::Parameter) readers[input].insert(node.group);
    }
    if (node.signature.is_product()) last_product = node.group;
    forward = std::max(forward, node.group + 1);
  }
  for (int group = 0; group < forward; ++group) total += group_seconds(graph, group, plain_processor());

  std::set<int> spread;
  for (const auto& [parameter, groups] : readers) {
    if (groups.size() > 1) spread.insert(groups.begin(), groups.end());
  }
  if (last_product < 0) return spread;
  if (spread.contains(last_product) || 2 * stages * group_seconds(graph, last_product, plain_processor()) > total) {
    for (int group = last_product; group < forward; ++group) spread.insert(group);
  }
  return spread;
}

}  // namespace soybean
