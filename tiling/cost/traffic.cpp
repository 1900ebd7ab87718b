#include "tiling/cost/traffic.h"

#include <map>
#include <set>
#include <tuple>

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

/// Adds the flows of what enters a parameter's group, and of its new values on their way out.
void add_parameter_flows(const Graph& graph, int parameter, bool sharded, std::vector<Flow>& flows) {
  using enum Flow::Kind;
  const ParameterGroup& own = graph.parameter_groups().at(parameter);
  const bool locally = gathers_partials_locally(graph, parameter, sharded);
  const int64_t bytes = element_bytes(own.access.type);
  bool on_shards = false;
  for (const int id : own.nodes) {
    const Node& node = graph.nodes()[id];
    // A gradient goes to the shards once, however many nodes read it there before the update.
    const bool takes = node.signature.runs_on_partials() || !std::exchange(on_shards, true);
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (!takes || !graph.enters_parameter_group(node, i)) continue;
      const int group = graph.producer(node.inputs[i]).group;
      const Access& written = graph.written_access(node.inputs[i]);
      if (!locally || group != own.follows || written.dims != own.access.dims)
        flows.push_back({group, own.follows, &written, &own.access, locally ? Tied : Shards, bytes, true,
                         group == own.follows, parameter});
    }
    if (node.outputs.front() != parameter) continue;
    on_shards = false;
    // Partial sums that were added up on each device have yet to go to the shards, and new values to the copies of a
    // tile.
    if (sharded && !locally) continue;
    flows.push_back({own.follows, own.follows, &own.access, &own.access, locally && !sharded ? Update : Shards, bytes,
                     !graph.tensor(parameter).learned, true, parameter});
  }
}

/// A quick test for the commonest case: both sides divide the same dimensions alike, and so each device keeps its own.
bool stays_put(const Flow& flow, const Plan& plan) {
  for (size_t cut = 0; cut < plan.cuts.size(); ++cut) {
    const int from = plan.splits[flow.from_group][cut];
    const int to = plan.splits[flow.to_group][cut];
    if (is_placed(from) && from == to && !flow.read->dims.empty()) continue;
    const int dim = flow.written->dim_of(from);
    if (dim < 0 || dim != flow.read->dim_of(to)) return false;
    const DimAccess& written = flow.written->dims[dim];
    const DimAccess& read = flow.read->dims[dim];
    if (written.window || read.window || written.scale != read.scale) return false;
  }
  return true;
}

/// A mirrored parameter has one flow: the all-reduce among all its copies. `tiles` are those of one stage.
int64_t mirrored_bytes(const Flow& update, const Tiling& tiles, const Plan& plan, const std::vector<int>& readers) {
  std::set<Split> stages;
  for (const int reader : readers)
    stages.insert(placement_of({plan.splits[reader].begin(), plan.splits[reader].begin() + tiles.cut_count()}));
  return 2 * update.element_bytes * (std::ssize(stages) * tiles.held() - volume(update.read->shape()));
}

void add_traffic(const Graph& graph, const Plan& plan, int count, Traffic& traffic) {
  const Ownership ownership = plan.ownership();
  const std::map<int, std::vector<int>> mirrored = mirrored_parameters(graph, plan);
  std::map<int, std::vector<Flow>> shared;
  for (const Flow& flow : find_flows(graph, {graph, plan})) {
    const auto mirrors = mirrored.find(flow.tensor);
    if (mirrors != mirrored.end() && flow.every_pass) continue;
    if (flow.kind == Flow::Kind::Value && share_transfers(graph, plan, flow.from_group, flow.to_group, *flow.read)) {
      const auto is_twin = [&](const Flow& other) {
        return lie_alike(plan, other.to_group, *other.read, flow.to_group, *flow.read);
      };
      if (std::ranges::any_of(shared[flow.tensor], is_twin)) continue;
      shared[flow.tensor].push_back(flow);
    }
    if (flow.kind == Flow::Kind::Value && stays_put(flow, plan)) continue;
    const auto tilings = [&](const Cuts& cuts) {
      return std::pair(
          Tiling(graph.groups()[flow.from_group].indices, *flow.written, plan.splits[flow.from_group], cuts,
                 plan.shares),
          Tiling(graph.groups()[flow.to_group].indices, *flow.read, plan.splits[flow.to_group], cuts, plan.shares));
    };
    const auto [whole_from, whole_to] = tilings(plan.cuts);
    // What crosses the first few cuts is what would be sent if their sides were single devices.
    int64_t slower = 0;
    for (int cut = 0; cut < std::ssize(plan.cuts); ++cut) {
      const auto [from, to] = tilings({plan.cuts.begin(), plan.cuts.begin() + cut + 1});
      const int64_t bytes = count * (mirrors != mirrored.end() ? mirrored_bytes(flow, to, plan, mirrors->second)
                                                               : flow.bytes(from, to, whole_from, whole_to, ownership));
      traffic.per_cut[cut] += bytes - std::exchange(slower, bytes);
    }
    traffic.per_group[std::max(flow.from_group, flow.to_group)] += slower;
    traffic.total += slower;
  }
}

}  // namespace

Tiling::Tiling(const IndexSpace& space, const Access& access, const Split& split, const Cuts& cuts,
               const Shares& shares)
    : cuts_(cuts), has_window_(access.has_window()), order_(access.order) {
  for (size_t cut = 0; cut < cuts.size(); ++cut) {
    // Every device has a scalar, wherever its group is placed.
    dim_at_.push_back(is_placed(split[cut]) && !access.dims.empty() ? split[cut] : access.dim_of(split[cut]));
  }
  for (const DimAccess& dim : access.dims) {
    std::vector<Range> ranges = {{0, space[dim.index].extent}};
    for (size_t cut = 0; cut < cuts.size(); ++cut) {
      std::vector<Range> finer;
      finer.reserve(ranges.size() * cuts[cut]);
      for (const Range range : ranges) {
        for (int side = 0; side < cuts[cut]; ++side) {
          const bool is_elsewhere = is_placed(split[cut]) && side != side_placed(split[cut]);
          finer.push_back(is_elsewhere              ? Range()
                          : split[cut] == dim.index ? side_of(range, side, cuts, shares, cut)
                                                    : range);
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
    const auto varies = [&](auto cut) {
      return plain.dim_at_[cut] == -1 && other.dim_at_[cut] == static_cast<int>(dim);
    };
    list_devices(plain.cuts_, varies, twins[dim]);
  }

  // Where a cut leaves the tile whole, only a side on which either is placed can have it in both.
  int first = 0;
  for (int cut = 0; cut < plain.cut_count(); ++cut) {
    const int entry = plain.dim_at_[cut] == -1 ? other.dim_at_[cut] : plain.dim_at_[cut];
    if (is_placed(entry)) first += side_placed(entry) * cut_stride(plain.cuts_, cut);
  }
  int64_t in_place = 0;
  for (int device : distinct) {
    device += first;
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
  Box result = Box::of_rank(static_cast<int>(ranges_.size()), order_);
  for (int dim = 0; dim < result.rank(); ++dim) result[dim] = ranges_[dim][device];
  return result;
}

// Each element has one owner, so it takes one hop for each tile that has it, but for the owner's.
int64_t elements_moved_to_shards(const Tiling& other, const Tiling& parameter, const Ownership& ownership) {
  const Cuts& cuts = parameter.cuts_;
  const int devices = device_count(cuts);
  const int block = devices / device_count(other.cuts_);
  int64_t in_place = 0;
  for (int device = 0; device < devices; ++device) {
    Box shard = parameter.box(device);
    // Each tier, from the fastest, shares a tile among those of its devices that have copies of it.
    for (int cut = parameter.cut_count() - 1, place = 0, sharers = 1; cut >= 0; --cut) {
      if (parameter.dim_at_[cut] == -1) {
        place += sharers * coordinate(cuts, device, cut);
        sharers *= cuts[cut];
      }
      if (sharers == 1 || (cut < std::ssize(ownership.alike) && ownership.alike[cut])) continue;
      const std::span<const int64_t> ratio = ratio_at(ownership.shares, cut);
      shard = ratio.empty() ? shard.part(place, sharers) : shard.part_in_ratio(place, ratio);
      place = 0;
      sharers = 1;
    }
    in_place += intersect(shard, other.box(device / block)).volume();
  }
  return other.held_ - in_place;
}

int64_t Flow::bytes(const Tiling& from, const Tiling& to, const Tiling& whole_from, const Tiling& whole_to,
                    const Ownership& ownership) const {
  if (kind == Kind::Tied && whole_from.same_elements(whole_to)) return 0;
  const bool to_shards = kind == Kind::Shards || kind == Kind::Tied;
  return element_bytes * (to_shards ? elements_moved_to_shards(from, whole_to, ownership) : elements_moved(from, to));
}

std::vector<Flow> find_flows(const Graph& graph, const ShardedParameters& sharded) {
  std::vector<Flow> flows;
  // The ways that each tensor is read, by group and by whether it is gathered again.
  std::map<std::tuple<int, int, bool>, std::vector<const Access*>> readers;
  for (const Node& node : graph.nodes()) {
    if (node.parameter >= 0 || node.signature.runs_on_partials()) continue;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const int id = node.inputs[i];
      const Access* read = &node.binding.inputs[i];
      std::vector<const Access*>& known = readers[{id, node.group, sharded.is_gathered_again(node, id)}];
      if (std::ranges::any_of(known, [&](const Access* other) { return *other == *read; })) continue;
      known.push_back(read);

      const TensorInfo& tensor = graph.tensor(id);
      if (tensor.kind == TensorKind::Value && !graph.is_replicated(id)) {
        flows.push_back({graph.producer(id).group, node.group, &graph.written_access(id), read, Flow::Kind::Value,
                         element_bytes(narrower(tensor.element, read->type)), true, false, id});
      } else if (tensor.kind == TensorKind::Parameter) {
        const ParameterGroup& own = graph.parameter_groups().at(id);
        const bool is_own = node.group == own.follows && read->dims == own.access.dims;
        if (own.follows < 0 || (is_own && !sharded.contains(id))) continue;
        flows.push_back({node.group, own.follows, read, &own.access,
                         sharded.contains(id) ? Flow::Kind::Shards : Flow::Kind::Tied, element_bytes(own.access.type),
                         true, node.group == own.follows, id});
      }
    }
  }
  for (const auto& [parameter, own] : graph.parameter_groups())
    add_parameter_flows(graph, parameter, sharded.contains(parameter), flows);
  return flows;
}

Traffic predict_traffic(const Workload& step, const Plan& plan) {
  Traffic traffic{std::vector<int64_t>(plan.cuts.size()), std::vector<int64_t>(step.graph->groups().size())};
  if (plan.cuts.empty()) return traffic;
  for (const Workload::Pass& pass : step.passes) {
    const Plan own = step.plan_of(pass, plan);
    add_traffic(*RunGraph(*pass.graph, own), own, pass.count, traffic);
  }
  return traffic;
}

}  // namespace soybean
