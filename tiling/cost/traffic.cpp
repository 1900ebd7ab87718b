#include "tiling/cost/traffic.h"

#include <map>

#include "engine/core/error.h"

namespace soybean {
namespace {

/// The numbers of the devices that lie on the first side of every cut for which `varies` is false.
template <typename Varies>
void list_devices(const Cuts& cuts, Varies varies, std::vector<int>& devices) {
  devices.assign(1, 0);
  int stride = 1;
  for (auto cut = std::ssize(cuts) - 1; cut >= 0; stride *= cuts[cut--]) {
    if (!varies(cut)) continue;
    const size_t before = devices.size();
    for (int side = 1; side < cuts[cut]; ++side) {
      for (size_t i = 0; i < before; ++i) devices.push_back(devices[i] + side * stride);
    }
  }
}

}  // namespace

Tiling::Tiling(const IndexSpace& space, const Access& access, const Split& split, const Cuts& cuts)
    : cuts_(cuts), has_window_(access.has_window()) {
  for (size_t cut = 0; cut < cuts.size(); ++cut) dim_at_.push_back(access.dim_of(split[cut]));
  for (const DimAccess& dim : access.dims) {
    std::vector<Range> ranges = {{0, space[dim.index].extent}};
    for (size_t cut = 0; cut < cuts.size(); ++cut) {
      std::vector<Range> finer;
      finer.reserve(ranges.size() * cuts[cut]);
      for (const Range range : ranges) {
        for (int side = 0; side < cuts[cut]; ++side) {
          finer.push_back(split[cut] == dim.index ? range.part(side, cuts[cut]) : range);
        }
      }
      ranges = std::move(finer);
    }
    for (Range& range : ranges) range = dim.range(range);
    ranges_.push_back(std::move(ranges));
    whole_ *= dim.extent;
  }
  for (int device = 0, devices = device_count(cuts); device < devices; ++device) {
    int64_t elements = 1;
    for (const std::vector<Range>& ranges : ranges_) elements *= ranges[device].size();
    held_ += elements;
  }
}

// An element that s devices hold and d need takes s + d - 1 hops, less one if some device does both. So all that
// is hard to count is the union, over devices, of what each has in both tilings.
int64_t elements_moved(const Tiling& a, const Tiling& b) {
  // The tiles of a tiling without windows are equal or apart, so that union falls into one part per distinct tile.
  SOYBEAN_ASSERT(!a.has_window_ || !b.has_window_);
  const Tiling& plain = a.has_window_ ? b : a;
  const Tiling& other = a.has_window_ ? a : b;
  const size_t rank = plain.ranges_.size();

  thread_local std::vector<int> distinct;
  thread_local std::array<std::vector<int>, kMaxRank> twins;
  list_devices(
      plain.cuts_, [&](auto cut) { return plain.dim_at_[cut] >= 0; }, distinct);
  for (size_t dim = 0; dim < rank; ++dim) {
    const auto varies = [&](auto cut) { return plain.dim_at_[cut] < 0 && other.dim_at_[cut] == static_cast<int>(dim); };
    list_devices(plain.cuts_, varies, twins[dim]);
  }

  int64_t in_place = 0;
  for (const int device : distinct) {
    int64_t elements = 1;
    for (size_t dim = 0; dim < rank && elements > 0; ++dim) {
      // The devices with this tile hold rising, perhaps overlapping, ranges of the other tiling.
      Range rest = plain.ranges_[dim][device];
      int64_t covered = 0;
      for (const int twin : twins[dim]) {
        const Range part = intersect(rest, other.ranges_[dim][device + twin]);
        covered += part.size();
        if (!part.empty()) rest.begin = part.end;
      }
      elements *= covered;
    }
    in_place += elements;
  }
  return a.held_ + b.held_ - a.whole_ - in_place;
}

std::vector<Flow> find_flows(const Graph& graph) {
  std::vector<Flow> flows;
  std::map<int, std::vector<Flow>> by_tensor;
  for (const Node& node : graph.nodes()) {
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const TensorInfo& tensor = graph.tensor(node.inputs[i]);
      if (tensor.kind != TensorKind::Value) continue;
      const Flow flow{graph.nodes()[tensor.producer].group, node.group, &graph.written_access(node.inputs[i]),
                      &node.binding.inputs[i]};
      std::vector<Flow>& earlier = by_tensor[node.inputs[i]];
      const auto same = [&](const Flow& other) { return other.to_group == flow.to_group && *other.read == *flow.read; };
      if (std::any_of(earlier.begin(), earlier.end(), same)) continue;
      earlier.push_back(flow);
      flows.push_back(flow);
    }
  }
  for (const Update& update : graph.updates()) {
    const int group = graph.nodes()[graph.tensor(update.gradient).producer].group;
    const Access* access = &graph.written_access(update.gradient);
    flows.push_back({group, group, access, access, true});
  }
  return flows;
}

Traffic predict_traffic(const Graph& graph, const Plan& plan) {
  Traffic traffic{std::vector<int64_t>(plan.cuts.size()), std::vector<int64_t>(graph.groups().size())};
  for (const Flow& flow : find_flows(graph)) {
    // What crosses the first few cuts is what would be sent if their sides were single devices.
    int64_t slower = 0;
    for (size_t cut = 0; cut < plan.cuts.size(); ++cut) {
      const Cuts cuts(plan.cuts.begin(), plan.cuts.begin() + static_cast<int>(cut) + 1);
      const int64_t bytes =
          kElementBytes *
          elements_moved({graph.groups()[flow.from_group].indices, *flow.written, plan.splits[flow.from_group], cuts},
                         {graph.groups()[flow.to_group].indices, *flow.read, plan.splits[flow.to_group], cuts});
      traffic.per_cut[cut] += bytes - slower;
      slower = bytes;
    }
    traffic.per_group[std::max(flow.from_group, flow.to_group)] += slower;
    traffic.total += slower;
  }
  return traffic;
}

}  // namespace soybean
