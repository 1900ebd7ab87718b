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
constexpr Processor kPlainProcessor = {DeviceKind::Gpu, 1, 1e30};
constexpr double kPlainBandwidth = 0.001;

/// An amount that each group has, and each stage's capacity for it.
struct Load {
  std::vector<double> before = {0};
  std::vector<double> capacities;

  void add(double amount) { before.push_back(before.back() + amount); }
  double even() const {
    return std::max(before.back(), 1e-30) / std::accumulate(capacities.begin(), capacities.end(), 0.0);
  }
  double of(int first, int end, size_t stage) const { return (before[end] - before[first]) / capacities[stage]; }
};

/// The end of each stage's run of groups. `sends` is the time of a cut after each group. It minimises the sum of the
/// stages' loads to the eighth power, which is nearly their maximum, but has no ties.
std::vector<int> balance(const Load& load, const std::vector<double>& sends) {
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
      for (int first = end - 1; first >= 0; --first) {
        const double kernels = load.of(first, end, stage);
        if (cost(kernels) >= next[end]) break;
        // Most of a transfer is hidden behind kernels of other micro-batches, so a stage is never left out for one.
        const double total = least[first] + cost(kernels + std::min(send_at(first) + send_at(end), even) / 2);
        if (total >= next[end]) continue;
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

void place_stages(const Graph& graph, size_t stage_cuts, const std::set<int>& spread, Plan& plan, Balance by) {
  if (stage_cuts == 0) return;
  const Cuts cuts(plan.cuts.begin(), plan.cuts.begin() + static_cast<int>(stage_cuts));
  const ForwardLives lives(graph);
  const auto forward = static_cast<int>(lives.crossing.size());
  const Processor& processor = plan.machine ? plan.machine->processor : kPlainProcessor;
  const double bandwidth = plan.machine ? plan.machine->crossings.front().bandwidth : kPlainBandwidth;
  Load load{.capacities = std::vector<double>(std::min(device_count(cuts), forward), 1)};
  std::vector<double> sends;
  for (int group = 0; group < forward; ++group) {
    load.add(spread.contains(group)      ? 0
             : by != Balance::Parameters ? group_seconds(graph, group, processor)
                                         : parameters_of(graph, group));
    // Parameters are counted in elements, beside which this only breaks ties.
    sends.push_back(by != Balance::Parameters ? 2 * lives.crossing[group] / bandwidth : 1e-3 * lives.crossing[group]);
  }
  const Shares& shares = by != Balance::Parameters ? plan.shares : plan.state_shares;
  for (int stage = 0; stage < std::ssize(load.capacities); ++stage) {
    for (int cut = 0; cut < std::ssize(cuts); ++cut)
      load.capacities[stage] *= cuts[cut] * fraction_of(coordinate(cuts, stage, cut), cuts, shares, cut);
  }
  for (int stage = 0; stage < std::ssize(load.capacities) && by == Balance::Staggered; ++stage)
    load.capacities[stage] *= std::pow(1 - 1 / static_cast<double>(std::max<int64_t>(plan.microbatches, 2)), stage);
  const std::vector<int> ends = balance(load, sends);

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
  for (int group = 0; group < forward; ++group) total += group_seconds(graph, group, kPlainProcessor);

  std::set<int> spread;
  for (const auto& [parameter, groups] : readers) {
    if (groups.size() > 1) spread.insert(groups.begin(), groups.end());
  }
  if (last_product < 0) return spread;
  if (spread.contains(last_product) || 2 * stages * group_seconds(graph, last_product, kPlainProcessor) > total) {
    for (int group = last_product; group < forward; ++group) spread.insert(group);
  }
  return spread;
}

}  // namespace soybean
