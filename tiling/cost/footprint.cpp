#include "tiling/cost/footprint.h"

#include <map>
#include <set>

#include "engine/core/parallel.h"
#include "engine/program/memory_plan.h"
#include "tiling/lower/resharder.h"
#include "tiling/plan/keeping.h"
#include "tiling/plan/run_graph.h"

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

/// A program of one device, whose buffers are about those of the plan's device `number`.
Program outline(const Graph& graph, const Plan& plan, int number) {
  const ShardedParameters sharded(graph, plan);
  Program program{plan.cuts, std::vector<DeviceProgram>(1)};
  DeviceProgram& device = program.devices[0];
  // Each tensor's tiles, the one that was written first.
  std::vector<std::vector<TileAt>> tiles(graph.tensors().size());
  const auto tile_of = [&](int id, const Box& box) {
    for (const TileAt& tile : tiles[id]) {
      if (tile.box == box) return tile.data;
    }
    const TensorInfo& info = graph.tensor(id);
    const Region region = sharded.contains(id) ? Region::Scratch : region_of(info.kind);
    tiles[id].push_back(add_tile(device, info.name, region, box, stored_type(graph, id)));
    if (tiles[id].size() > 1) {
      device.instructions.push_back(
          {LocalCopy{{{{}, tiles[id].back().data, tiles[id].front().data, {}}}}, Lane::Compute, 0, ""});
    }
    return tiles[id].back().data;
  };

  for (const Node& node : graph.nodes()) {
    if (node.parameter >= 0) continue;
    const std::vector<Range> ranges =
        index_ranges(graph.groups()[node.group].indices, plan.splits[node.group], plan.cuts, number, plan.shares);
    if (node.points(ranges) == 0) continue;
    Compute compute;
    for (size_t i = 0; i < node.inputs.size(); ++i)
      compute.inputs.push_back(tile_of(node.inputs[i], node.binding.inputs[i].box(ranges)));
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      compute.outputs.push_back(tile_of(node.outputs[i], node.binding.outputs[i].box(ranges)));
      compute.in_place.push_back(node.signature.outputs()[i].in_place);
    }
    device.instructions.push_back({std::move(compute), Lane::Compute, node.group, ""});
    for (const int input : node.inputs) {
      if (sharded.contains(input)) tiles[input].clear();
    }
  }
  for (const Node& node : graph.nodes()) {
    if (node.parameter < 0) continue;
    const Access& access = graph.parameter_groups().at(node.parameter).access;
    const Box tile = access.box(
        index_ranges(graph.groups()[node.group].indices, plan.splits[node.group], plan.cuts, number, plan.shares));
    const int copies = count_copies(access, plan.splits[node.group], plan.cuts);
    const Box shard = {{0, divide_up(tile.volume(), copies)}};
    const bool is_sharded = sharded.contains(node.parameter);
    // A gradient that is being summed, or waits for a norm, holds its memory until the step ends.
    const bool waits = !node.signature.runs_on_partials() && (copies > 1 || node.outputs.front() != node.parameter);
    for (const int input : node.inputs) {
      const TensorKind kind = graph.tensor(input).kind;
      if (kind == TensorKind::State) tile_of(input, shard);
      if (input == node.parameter && access.type != ElementType::Float32)
        add_tile(device, "master", Region::Persistent, shard);
      if (input == node.parameter && is_sharded) add_tile(device, "shard", Region::Persistent, shard, access.type);
      if (kind == TensorKind::Accumulator) tile_of(input, is_sharded ? shard : tile);
      if (kind == TensorKind::Value && waits && !is_sharded)
        device.kept.push_back(
            {input, "", {}, tile, tiles[input].empty() ? tile_of(input, tile) : tiles[input].front().data});
    }
  }

  plan_memory(device);
  return program;
}

}  // namespace

Footprint measure_footprint(std::span<const Program> programs, int input_slots) {
  const Program& program = programs.back();
  Footprint footprint;
  size_t fullest = 0;
  for (int device = 0; device < std::ssize(program.devices); ++device) {
    const ArenaSize size(programs, device);
    const int64_t bytes = size.total(input_slots);
    footprint.per_device.push_back(bytes);
    footprint.lasting.push_back(size.persistent + size.accumulators);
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

int64_t cpu_workspace_bytes(std::span<const Program> programs, int threads) {
  const int before = thread_count();
  set_thread_count(threads);
  std::map<std::pair<std::string, std::vector<Shape>>, int64_t> known;
  std::array<int64_t, 2> most{};
  for (const Program& program : programs) {
    for (const DeviceProgram& device : program.devices) {
      for (const Instruction& instruction : device.instructions) {
        const auto* compute = std::get_if<Compute>(&instruction.action);
        if (compute == nullptr) continue;
        std::vector<Shape> shapes;
        for (const auto* boxes : {&compute->tile.inputs, &compute->tile.outputs}) {
          for (const Box& box : *boxes) shapes.push_back(box.shape());
        }
        const auto [entry, is_new] = known.try_emplace({compute->op->name(), std::move(shapes)});
        if (is_new) entry->second = round_up(compute->op->cpu_kernel(compute->tile)->workspace_bytes(), kAlignment);
        int64_t& lane = most[static_cast<size_t>(instruction.lane)];
        lane = std::max(lane, entry->second);
      }
    }
  }
  set_thread_count(before);
  return most[0] + most[1];
}

Footprint estimate_footprint(const Graph& graph, const Plan& plan, int input_slots, int in_flight) {
  const RunGraph run_graph(graph, plan);
  std::set<int> busiest;
  for (const Split& split : plan.splits) busiest.insert(busiest_device(split, plan.cuts, plan.shares));
  Footprint largest;
  for (const int device : busiest) {
    const Program program = outline(*run_graph, plan, device);
    Footprint own = measure_footprint({&program, 1}, input_slots);
    own.bytes += (in_flight - 1) * program.devices[0].region_bytes(Region::Scratch);
    if (own.bytes >= largest.bytes) largest = std::move(own);
  }
  largest.per_device.assign(plan.devices_used(), largest.bytes);
  largest.lasting.resize(plan.devices_used(), int64_t{largest.lasting.front()});
  return largest;
}

int64_t group_bytes(const Graph& graph, const Plan& plan, int group, const Split& split, const Cuts& cuts) {
  const Group& info = graph.groups()[group];
  const std::vector<Range> ranges =
      index_ranges(info.indices, split, cuts, busiest_device(split, cuts, plan.shares), plan.shares);
  const Node& forward = graph.nodes()[info.nodes.front()];
  std::set<int> read_later;
  for (size_t i = 1; i < info.nodes.size() && !plan.recomputed.contains(group); ++i) {
    read_later.insert(graph.nodes()[info.nodes[i]].inputs.begin(), graph.nodes()[info.nodes[i]].inputs.end());
  }
  int64_t bytes = 0;
  const auto add = [&](int id, int64_t elements) { bytes += elements * element_bytes(stored_type(graph, id)); };
  for (size_t i = 0; i < forward.inputs.size(); ++i) {
    const TensorKind kind = graph.tensor(forward.inputs[i]).kind;
    const Access& access = forward.binding.inputs[i];
    const int sharers =
        kind == TensorKind::Parameter && plan.sharded.contains(group) ? count_copies(access, split, cuts) : 1;
    if (kind != TensorKind::Value || read_later.contains(forward.inputs[i]))
      add(forward.inputs[i], divide_up(access.box(ranges).volume(), sharers));
  }
  for (size_t i = 0; i < forward.outputs.size(); ++i) {
    if (read_later.contains(forward.outputs[i]))
      add(forward.outputs[i], forward.binding.outputs[i].box(ranges).volume());
  }
  for (const int parameter : info.parameters) {
    const ParameterGroup& own = graph.parameter_groups().at(parameter);
    if (own.nodes.empty()) continue;
    const int64_t tile = own.access.box(ranges).volume();
    add(parameter, plan.sharded.contains(group) ? divide_up(tile, count_copies(own.access, split, cuts)) : tile);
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
