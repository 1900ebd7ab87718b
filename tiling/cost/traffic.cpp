#include "tiling/cost/traffic.h"

#include <map>

#include "engine/core/error.h"
#include "tiling/lower/parameters.h"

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

/// What enters a parameter's group, and its new values on their way out.
void add_parameter_flows(const Graph& graph, int parameter, std::vector<Flow>& flows) {
  using enum Flow::Kind;
  const ParameterGroup& own = graph.parameter_groups().at(parameter);
  const bool locally = gathers_addends_locally(graph, parameter);
  const int64_t bytes = element_bytes(own.access.type);
  bool on_shards = false;
  for (const int id : own.nodes) {
    const Node& node = graph.nodes()[id];
    // A gradient goes to the shards once, however many nodes read it there before the update.
    const bool takes = node.signature.runs_on_addends() || !std::exchange(on_shards, true);
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (!takes || !graph.enters_parameter_group(node, i)) continue;
      const int group = graph.producer(node.inputs[i]).group;
      const Access& written = graph.written_access(node.inputs[i]);
      if (!locally || group != own.follows || written.dims != own.access.dims)
        flows.push_back({group, own.follows, &written, &own.access, locally ? Tied : Shards, bytes});
    }
    if (node.outputs.front() != parameter) continue;
    on_shards = false;
    flows.push_back({own.follows, own.follows, &own.access, &own.access, locally ? Update : Shards, bytes,
                     !graph.tensor(parameter).learned});
  }
}

void add_traffic(const Graph& graph, const Plan& plan, int count, Traffic& traffic) {
  for (const Flow& flow : find_flows(graph)) {
    const auto tilings = [&](const Cuts& cuts) {
      return std::pair(
          Tiling(graph.groups()[flow.from_group].indices, *flow.written, plan.splits[flow.from_group], cuts),
          Tiling(graph.groups()[flow.to_group].indices, *flow.read, plan.splits[flow.to_group], cuts));
    };
    const auto [whole_from, whole_to] = tilings(plan.cuts);
    // What crosses the first few cuts is what would be sent if their sides were single devices.
    int64_t slower = 0;
    for (int cut = 0; cut < std::ssize(plan.cuts); ++cut) {
      const auto [from, to] = tilings({plan.cuts.begin(), plan.cuts.begin() + cut + 1});
      const int64_t bytes = count * flow.bytes(from, to, whole_from, whole_to, plan.alike);
      traffic.per_cut[cut] += bytes - std::exchange(slower, bytes);
    }
    traffic.per_group[std::max(flow.from_group, flow.to_group)] += slower;
    traffic.total += slower;
  }
}

}  // namespace

Tiling::Tiling(const IndexSpace& space, const Access& access, const Split& split, const Cuts& cuts)
    : cuts_(cuts), has_window_(access.has_window()), order_(access.order) {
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
  thread_local std::array<std::vector<int>, kMaxDims> twins;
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

Box Tiling::box(int device) const {
  Box result(Shape(ranges_.size(), 1), order_);
  for (int dim = 0; dim < result.rank(); ++dim) result[dim] = ranges_[dim][device];
  return result;
}

// Each element has one owner, so it takes one hop for each tile that has it, but for the owner's.
int64_t elements_moved_to_shards(const Tiling& other, const Tiling& parameter, const Alike& alike) {
  const Cuts& cuts = parameter.cuts_;
  const int devices = device_count(cuts);
  const int block = devices / device_count(other.cuts_);
  int64_t in_place = 0;
  for (int device = 0; device < devices; ++device) {
    Box shard = parameter.box(device);
    // Each tier, from the fastest, shares a tile among those of its devices that have copies of it.
    for (int cut = parameter.cut_count() - 1, place = 0, sharers = 1; cut >= 0; --cut) {
      if (parameter.dim_at_[cut] < 0) {
        place += sharers * coordinate(cuts, device, cut);
        sharers *= cuts[cut];
      }
      if (sharers == 1 || (cut < std::ssize(alike) && alike[cut])) continue;
      shard = shard.part(std::exchange(place, 0), std::exchange(sharers, 1));
    }
    in_place += intersect(shard, other.box(device / block)).volume();
  }
  return other.held_ - in_place;
}

int64_t Flow::bytes(const Tiling& from, const Tiling& to, const Tiling& whole_from, const Tiling& whole_to,
                    const Alike& alike) const {
  if (kind == Kind::Tied && whole_from.same_elements(whole_to)) return 0;
  const bool to_shards = kind == Kind::Shards || kind == Kind::Tied;
  return element_bytes * (to_shards ? elements_moved_to_shards(from, whole_to, alike) : elements_moved(from, to));
}

std::vector<Flow> find_flows(const Graph& graph) {
  std::vector<Flow> flows;
  std::map<int, std::vector<std::pair<int, const Access*>>> readers;
  for (const Node& node : graph.nodes()) {
    if (node.parameter >= 0 || node.signature.runs_on_addends()) continue;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const int id = node.inputs[i];
      const Access* read = &node.binding.inputs[i];
      const auto same = [&](const auto& reader) { return reader.first == node.group && *reader.second == *read; };
      if (std::ranges::any_of(readers[id], same)) continue;
      readers[id].emplace_back(node.group, read);

      const TensorInfo& tensor = graph.tensor(id);
      if (tensor.kind == TensorKind::Value && !graph.is_replicated(id)) {
        flows.push_back({graph.producer(id).group, node.group, &graph.written_access(id), read, Flow::Kind::Value,
                         element_bytes(narrower(tensor.element, read->type))});
      } else if (tensor.kind == TensorKind::Parameter) {
        const ParameterGroup& own = graph.parameter_groups().at(id);
        const bool is_own = node.group == own.follows && read->dims == own.access.dims;
        if (own.follows >= 0 && !is_own)
          flows.push_back(
              {node.group, own.follows, read, &own.access, Flow::Kind::Tied, element_bytes(own.access.type)});
      }
    }
  }
  for (const auto& [parameter, own] : graph.parameter_groups()) add_parameter_flows(graph, parameter, flows);
  return flows;
}

Traffic predict_traffic(const Workload& step, const Plan& plan) {
  Traffic traffic{std::vector<int64_t>(plan.cuts.size()), std::vector<int64_t>(step.graph->groups().size())};
  if (plan.cuts.empty()) return traffic;
  for (const Workload::Pass& pass : step.passes)
    add_traffic(*pass.graph, step.plan_of(pass, plan), pass.count, traffic);
  return traffic;
}

}  // namespace soybean
