#include "tiling/cost/footprint.h"

#include <map>
#include <set>

#include "engine/program/memory_plan.h"
#include "tiling/lower/resharder.h"

namespace soybean {

namespace {

ElementType stored_type(const Graph& graph, int id) {
  const bool is_parameter = graph.tensor(id).kind == TensorKind::Parameter;
  return is_parameter ? graph.parameter_groups().at(id).access.type : graph.tensor(id).element;
}

Region region_of(TensorKind kind) {
  if (kind == TensorKind::Value) return Region::Scratch;
  if (kind == TensorKind::Accumulator) return Region::Accumulators;
  return kind == TensorKind::Input || kind == TensorKind::Constant ? Region::Input : Region::Persistent;
}

}  // namespace

Footprint measure_footprint(std::span<const Program> programs, int input_slots) {
  const Program& program = programs.back();
  Footprint footprint;
  size_t fullest = 0;
  for (int device = 0; device < std::ssize(program.devices); ++device) {
    const int64_t bytes = ArenaSize(programs, device).total(input_slots);
    if (bytes > footprint.bytes) fullest = device;
    footprint.bytes = std::max(footprint.bytes, bytes);
  }
  footprint.largest = program.devices[fullest].buffers;
  std::stable_sort(footprint.largest.begin(), footprint.largest.end(),
                   [](const Buffer& a, const Buffer& b) { return a.bytes() > b.bytes(); });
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
    tiles[id].push_back(add_tile(device, info.name, region_of(info.kind), box, stored_type(graph, id)));
    if (tiles[id].size() > 1) {
      device.instructions.push_back(
          {LocalCopy{{{{}, tiles[id].back().data, tiles[id].front().data, {}}}}, Lane::Compute, 0, ""});
    }
    return tiles[id].back().data;
  };

  for (const Node& node : graph.nodes()) {
    if (node.parameter >= 0) continue;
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
  for (const Node& node : graph.nodes()) {
    if (node.parameter < 0) continue;
    const Access& access = graph.parameter_groups().at(node.parameter).access;
    const Box tile =
        access.box(index_ranges(graph.groups()[node.group].indices, plan.splits[node.group], plan.cuts, 0));
    const int copies = count_copies(access, plan.splits[node.group], plan.cuts);
    // A gradient that is being summed, or waits for a norm, holds its memory until the step ends.
    const bool waits = !node.signature.runs_on_addends() && (copies > 1 || node.outputs.front() != node.parameter);
    for (const int input : node.inputs) {
      const TensorKind kind = graph.tensor(input).kind;
      if (kind == TensorKind::State) tile_of(input, {{0, divide_up(tile.volume(), copies)}});
      if (input == node.parameter && access.type != ElementType::Float32)
        add_tile(device, "master", Region::Persistent, {{0, divide_up(tile.volume(), copies)}});
      if (kind == TensorKind::Accumulator) tile_of(input, tile);
      if (kind == TensorKind::Value && waits)
        device.kept.push_back(
            {input, "", {}, tile, tiles[input].empty() ? tile_of(input, tile) : tiles[input].front().data});
    }
  }

  plan_memory(device);
  return measure_footprint({&program, 1}, input_slots);
}

int64_t group_bytes(const Graph& graph, int group, const Split& split, const Cuts& cuts) {
  const Group& info = graph.groups()[group];
  const std::vector<Range> ranges = index_ranges(info.indices, split, cuts, 0);
  const Node& forward = graph.nodes()[info.nodes.front()];
  std::set<int> read_later;
  for (size_t i = 1; i < info.nodes.size(); ++i) {
    read_later.insert(graph.nodes()[info.nodes[i]].inputs.begin(), graph.nodes()[info.nodes[i]].inputs.end());
  }
  int64_t bytes = 0;
  const auto add = [&](int id, int64_t elements) { bytes += elements * element_bytes(stored_type(graph, id)); };
  for (size_t i = 0; i < forward.inputs.size(); ++i) {
    const bool stays =
        graph.tensor(forward.inputs[i]).kind != TensorKind::Value || read_later.contains(forward.inputs[i]);
    if (stays) add(forward.inputs[i], forward.binding.inputs[i].box(ranges).volume());
  }
  for (size_t i = 0; i < forward.outputs.size(); ++i) {
    if (read_later.contains(forward.outputs[i]))
      add(forward.outputs[i], forward.binding.outputs[i].box(ranges).volume());
  }
  for (const int parameter : info.parameters) {
    const ParameterGroup& own = graph.parameter_groups().at(parameter);
    if (own.nodes.empty()) continue;
    const int64_t tile = own.access.box(ranges).volume();
    add(parameter, tile);
    if (own.access.type != ElementType::Float32)
      bytes += divide_up(tile, count_copies(own.access, split, cuts)) * kElementBytes;
    for (const int input : graph.nodes()[own.nodes.back()].inputs) {
      if (graph.tensor(input).kind == TensorKind::State)
        add(input, divide_up(tile, count_copies(own.access, split, cuts)));
    }
  }
  return bytes;
}

}  // namespace soybean
