#include "tiling/cost/footprint.h"

#include <map>
#include <set>

#include "engine/program/memory_plan.h"
#include "tiling/lower/resharder.h"

namespace soybean {

Footprint measure_footprint(const Program& program, int input_slots) {
  Footprint footprint;
  size_t fullest = 0;
  for (int device = 0; device < std::ssize(program.devices); ++device) {
    const int64_t bytes = ArenaSize({&program, 1}, device).total(input_slots);
    if (bytes > footprint.bytes) fullest = device;
    footprint.bytes = std::max(footprint.bytes, bytes);
  }
  footprint.largest = program.devices[fullest].buffers;
  std::stable_sort(footprint.largest.begin(), footprint.largest.end(),
                   [](const Buffer& a, const Buffer& b) { return a.count > b.count; });
  // A buffer that is written in place of another is the same memory.
  const auto same = [](const Buffer& a, const Buffer& b) { return a.region == b.region && a.offset == b.offset; };
  footprint.largest.erase(std::unique(footprint.largest.begin(), footprint.largest.end(), same),
                          footprint.largest.end());
  footprint.largest.resize(std::min<size_t>(footprint.largest.size(), 3));
  return footprint;
}

Footprint estimate_footprint(const Graph& graph, const Plan& plan, int input_slots) {
  Program program{plan.cuts, std::vector<DeviceProgram>(1)};
  DeviceProgram& device = program.devices[0];
  // Each tensor's tiles, the one that was written first.
  std::vector<std::vector<TileAt>> tiles(graph.tensors().size());
  const auto tile_of = [&](int id, const Box& box) {
    for (const TileAt& tile : tiles[id]) {
      if (tile.box == box) return tile.data;
    }
    const TensorInfo& info = graph.tensor(id);
    const Region region = info.kind == TensorKind::Value   ? Region::Scratch
                          : info.kind == TensorKind::Input ? Region::Input
                                                           : Region::Persistent;
    tiles[id].push_back(add_tile(device, info.name, region, box));
    if (tiles[id].size() > 1) {
      device.instructions.push_back(
          {LocalCopy{{{{}, tiles[id].back().data, tiles[id].front().data, {}}}}, Lane::Compute, 0, ""});
    }
    return tiles[id].back().data;
  };

  for (const Node& node : graph.nodes()) {
    const std::vector<Range> ranges =
        index_ranges(graph.groups()[node.group].indices, plan.splits[node.group], plan.cuts, 0);
    Compute compute;
    for (size_t i = 0; i < node.inputs.size(); ++i)
      compute.inputs.push_back(tile_of(node.inputs[i], node.binding.inputs[i].box(ranges)));
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      compute.outputs.push_back(tile_of(node.outputs[i], node.binding.outputs[i].box(ranges)));
      compute.in_place.push_back(node.signature.outputs()[i].in_place);
    }
    device.instructions.push_back({std::move(compute), Lane::Compute, node.group, ""});
  }
  for (const Update& update : graph.updates()) {
    const TileAt& gradient = tiles[update.gradient].front();
    const int group = graph.nodes()[graph.tensor(update.gradient).producer].group;
    const int copies = count_copies(graph.written_access(update.gradient), plan.splits[group], plan.cuts);
    for (const int state : update.states) tile_of(state, {{0, divide_up(gradient.box.volume(), copies)}});
    // A gradient that is being summed holds its memory until the step ends.
    if (copies > 1) device.kept.push_back({update.gradient, "", {}, gradient.box, gradient.data});
  }
  plan_memory(device);
  return measure_footprint(program, input_slots);
}

int64_t group_bytes(const Graph& graph, int group, const Split& split, const Cuts& cuts) {
  const Group& info = graph.groups()[group];
  const std::vector<Range> ranges = index_ranges(info.indices, split, cuts, 0);
  const Node& forward = graph.nodes()[info.nodes.front()];
  std::set<int> read_later;
  for (size_t i = 1; i < info.nodes.size(); ++i) {
    read_later.insert(graph.nodes()[info.nodes[i]].inputs.begin(), graph.nodes()[info.nodes[i]].inputs.end());
  }
  int64_t elements = 0;
  for (size_t i = 0; i < forward.inputs.size(); ++i) {
    const bool stays =
        graph.tensor(forward.inputs[i]).kind != TensorKind::Value || read_later.contains(forward.inputs[i]);
    if (stays) elements += forward.binding.inputs[i].box(ranges).volume();
  }
  for (size_t i = 0; i < forward.outputs.size(); ++i) {
    if (read_later.contains(forward.outputs[i])) elements += forward.binding.outputs[i].box(ranges).volume();
  }
  for (const int update : info.updates) {
    const Access& access = graph.written_access(graph.updates()[update].gradient);
    const int64_t tile = access.box(ranges).volume();
    elements += tile + std::ssize(graph.updates()[update].states) * divide_up(tile, count_copies(access, split, cuts));
  }
  return elements * kElementBytes;
}

}  // namespace soybean
