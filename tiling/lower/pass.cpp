#include "tiling/lower/pass.h"

#include <algorithm>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "engine/core/error.h"
#include "engine/program/batch.h"
#include "engine/program/fuse.h"
#include "engine/program/repeat.h"
#include "tiling/lower/parameters.h"
#include "tiling/plan/run_graph.h"

namespace soybean {
namespace {

Draft start_draft(const Plan& plan, const std::vector<int>& wanted, const std::shared_ptr<RouteBook>& routes) {
  const Ownership ownership = plan.ownership();
  Draft draft{{plan.cuts, std::vector<DeviceProgram>(plan.devices_used()), join_alike(plan.cuts, ownership.alike)},
              ownership.tier_shares(plan.cuts),
              routes,
              {}};
  for (int device = 0; device < plan.devices_used(); ++device) {
    draft.devices[device].omitted = !wanted.empty() && std::ranges::count(wanted, device) == 0;
    if (!draft.devices[device].omitted) draft.wanted.push_back(device);
  }
  return draft;
}

class Lowering {
 public:
  Lowering(const Graph& graph, const Plan& plan, const ParameterLayouts& parameters, Draft empty)
      : graph_(graph),
        plan_(plan),
        sharded_(ParameterLowering::sharded_in(graph, parameters)),
        readers_(graph.tensors().size()),
        written_(graph.tensors().size()),
        program_(std::move(empty)),
        parameters_(graph, program_, parameters) {
    SOYBEAN_ASSERT(plan.splits.size() == graph.groups().size());
    for (size_t group = 0; group < plan.splits.size(); ++group) {
      auto& ranges = ranges_.emplace_back();
      for (int device = 0; device < plan.devices_used(); ++device) {
        ranges.push_back(
            index_ranges(graph.groups()[group].indices, plan.splits[group], plan.cuts, device, plan.shares));
      }
    }
    for (const Node& node : graph.nodes()) {
      if (node.parameter >= 0 || node.signature.runs_on_partials()) continue;
      for (size_t i = 0; i < node.inputs.size(); ++i) {
        const size_t before = readers_[node.inputs[i]].size();
        reader_of(node, i);
        if (sharded_.contains(node.inputs[i]) && readers_[node.inputs[i]].size() > before)
          gatherings_.emplace_back(&node, i);
      }
    }
  }

  Program run(const std::set<int>& keep, bool only_updates) && {
    for (const TensorKind kind : {TensorKind::Input, TensorKind::Constant}) {
      for (const int input : graph_.tensors_of(kind)) place_input(input);
    }
    // By device, the first instruction of any backward pass.
    std::vector<int> backward;
    for (const Node& node : graph_.nodes()) {
      for (size_t device = backward.size(); device < program_.devices.size() && node.backward; ++device)
        backward.push_back(static_cast<int>(program_.devices[device].instructions.size()));
      node.parameter < 0 ? lower_node(node) : lower_parameter_node(node);
    }
    parameters_.flush();

    for (const int result : graph_.results()) publish(result, partials_of(result), &DeviceProgram::results);
    for (const int value : keep) {
      std::vector<Tiles> parts = parameters_.partials_of(value);
      if (parts.empty()) parts.push_back(partials_of(value));
      for (const Tiles& part : parts) publish(value, part, &DeviceProgram::kept);
    }
    if (only_updates) parameters_.drop_all_but_updates();
    for (size_t device = 0; device < backward.size() && !only_updates; ++device)
      repeat_cheap_kernels(program_.devices[device], backward[device]);
    for (DeviceProgram& device : program_.devices) {
      fuse(device);
      batch_small_kernels(device);
    }
    return std::move(static_cast<Program&>(program_));
  }

 private:
  /// One way that a group reads a tensor. Each gets its own conversion, as the planner counts them.
  struct Reader {
    int group;
    const Access* access;
    bool again;
    Tiles copies;
  };

  Reader& reader_of(const Node& node, size_t i) {
    const Access& access = node.binding.inputs[i];
    const bool again = sharded_.is_gathered_again(node, node.inputs[i]);
    for (Reader& reader : readers_[node.inputs[i]]) {
      if (reader.group == node.group && reader.again == again && *reader.access == access) return reader;
    }
    return readers_[node.inputs[i]].emplace_back(Reader{node.group, &access, again, {}});
  }

  Layout layout(int group, const Access& access) const {
    Layout boxes;
    boxes.reserve(ranges_[group].size());
    for (const std::vector<Range>& ranges : ranges_[group]) boxes.push_back(access.box(ranges));
    return boxes;
  }

  Tiles add_tiles_of(int tensor, Region region, const Layout& boxes) {
    return add_tiles(program_, graph_.tensor(tensor).name, region, boxes, graph_.tensor(tensor).element);
  }

  void publish(int tensor, Tiles tiles, std::vector<Placement> DeviceProgram::*list) {
    const TensorInfo& info = graph_.tensor(tensor);
    if (list != &DeviceProgram::inputs) {
      SOYBEAN_ASSERT(is_floating(info.element));
      tiles = cast_locally(program_, {info.name, info.producer < 0 ? 0 : graph_.producer(tensor).group}, tiles);
    }
    const std::optional<float> constant = info.kind == TensorKind::Constant ? std::optional(info.value) : std::nullopt;
    for (const int device : program_.wanted) {
      if (list == &DeviceProgram::inputs && tiles[device].box.empty()) continue;
      (program_.devices[device].*list)
          .push_back({tensor,
                      info.name,
                      info.shape,
                      tiles[device].box,
                      tiles[device].data,
                      {},
                      constant,
                      0,
                      info.is_batched()});
    }
  }

  void place_input(int input) {
    std::map<Layout, Tiles> loaded;
    for (Reader& reader : readers_[input]) {
      const Layout boxes = layout(reader.group, *reader.access);
      if (!loaded.contains(boxes))
        publish(input, loaded[boxes] = add_tiles_of(input, Region::Input, boxes), &DeviceProgram::inputs);
      const Transfer transfer{graph_.tensor(input).name, reader.group, Reduction::Sum, reader.access->type};
      reader.copies = cast_locally(program_, transfer, loaded[boxes]);
    }
  }

  /// A replicated value is the first device's copy, and zeros on the others.
  Tiles partials_of(int value) {
    if (graph_.producer(value).parameter >= 0) {
      parameters_.flush();
      return parameters_.partials_of(value).at(0);
    }
    Tiles partials = written_[value];
    for (const int device : program_.wanted) {
      if (device == 0 || !graph_.is_replicated(value)) continue;
      DeviceProgram& program = program_.devices[device];
      partials[device] = add_tile(program, graph_.tensor(value).name, Region::Scratch, partials[device].box,
                                  graph_.tensor(value).element);
      const LocalCopy zeros{{{BoxOp::run(nullptr, partials[device].box.volume()), partials[device].data, {}, {}}}};
      program.instructions.push_back(
          {zeros, Lane::Compute, graph_.producer(value).group, graph_.tensor(value).name + ", empty"});
    }
    return partials;
  }

  void lower_parameter_node(const Node& node) {
    std::vector<Tiles> entering(node.inputs.size());
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (graph_.enters_parameter_group(node, i)) entering[i] = partials_of(node.inputs[i]);
      if (node.signature.inputs()[i].open) continue;
      SOYBEAN_ASSERT(graph_.is_replicated(node.inputs[i]));
      entering[i] = written_[node.inputs[i]];
    }
    parameters_.add(node, std::move(entering));
  }

  Tiles operand(const Node& node, size_t i) {
    if (node.signature.runs_on_partials()) {
      Tiles partials = partials_of(node.inputs[i]);
      SOYBEAN_ASSERT(layout_of(partials) == layout(node.group, node.binding.inputs[i]));
      return partials;
    }
    Reader& reader = reader_of(node, i);
    // A parameter that must be gathered is gathered late, so that it takes memory for no longer than it must.
    if (reader.copies.empty())
      reader.copies =
          parameters_.read(node.inputs[i], layout(reader.group, *reader.access), reader.access->type, reader.group);
    return reader.copies;
  }

  /// Starts to gather the next sharded weight, which then travels while this node's kernel runs.
  void gather_ahead(const Node& node) {
    if (gatherings_.empty() || gatherings_.front().first != &node) return;
    while (!gatherings_.empty() && gatherings_.front().first == &node) gatherings_.pop_front();
    if (!gatherings_.empty()) operand(*gatherings_.front().first, gatherings_.front().second);
  }

  void lower_node(const Node& node) {
    std::vector<Tiles> inputs;
    inputs.reserve(node.inputs.size());
    for (size_t i = 0; i < node.inputs.size(); ++i) inputs.push_back(operand(node, i));
    gather_ahead(node);

    if (const Signature::Operand& first = node.signature.outputs().front(); first.alias) {
      Tiles& tiles = written_[node.outputs.front()] = inputs[first.in_place];
      const Layout boxes = layout(node.group, node.binding.outputs.front());
      for (size_t device = 0; device < tiles.size(); ++device) tiles[device].box = boxes[device];
    } else {
      for (size_t i = 0; i < node.outputs.size(); ++i) {
        written_[node.outputs[i]] =
            add_tiles_of(node.outputs[i], Region::Scratch, layout(node.group, node.binding.outputs[i]));
      }
      for (const int device : program_.wanted) emit_tile(node, inputs, device);
    }

    // Converting at once lets the transfer overlap whatever is computed before the reader runs.
    for (const int output : node.outputs) {
      const TensorInfo& info = graph_.tensor(output);
      for (Reader& reader : readers_[output]) {
        const ElementType type = reader.access->type;
        const Layout boxes = layout(reader.group, *reader.access);
        Transfer transfer{info.name, std::max(reader.group, node.group), graph_.reduction(output), type};
        if (graph_.is_replicated(output)) {
          reader.copies = copy_locally(program_, transfer, written_[output], boxes);
          continue;
        }
        if (const Reader* twin = served_twin(output, node.group, reader)) {
          reader.copies = twin->copies;
          continue;
        }
        transfer.type = narrower(info.element, type);
        reader.copies = convert(program_, transfer, written_[output], boxes, type);
      }
    }
  }

  /// An earlier reader that has had the same tiles, and shares them.
  const Reader* served_twin(int value, int writer, const Reader& reader) const {
    const auto shares = [&](const Reader& own) {
      return share_transfers(graph_, plan_, writer, own.group, *own.access);
    };
    if (readers_[value].size() == 1 || !shares(reader)) return nullptr;
    for (const Reader* other = readers_[value].data(); other != &reader; ++other) {
      if (shares(*other) && lie_alike(plan_, other->group, *other->access, reader.group, *reader.access)) return other;
    }
    return nullptr;
  }

  void emit_tile(const Node& node, const std::vector<Tiles>& inputs, int device) {
    const std::vector<Range>& ranges = ranges_[node.group][device];
    if (std::ranges::all_of(node.outputs, [&](int output) { return written_[output][device].box.empty(); })) return;
    Compute compute{node.op, graph_.tile(node, ranges), {}, {}, {}, node.flops(ranges)};
    for (const Tiles& input : inputs) compute.inputs.push_back(input[device].data);
    LocalCopy nothing;
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      const TileAt& output = written_[node.outputs[i]][device];
      if (output.box.empty()) continue;
      compute.outputs.push_back(output.data);
      compute.in_place.push_back(node.signature.outputs()[i].in_place);
      nothing.steps.push_back({BoxOp::run(nullptr, output.box.volume()), output.data, {}, {}});
      nothing.steps.back().op.fill = identity_of(node.signature.outputs()[i].reduction);
    }

    const std::string label =
        graph_.groups()[node.group].layer + (node.repeats ? " recomputed " : " ") + node.op->name();
    std::vector<Instruction>& instructions = program_.devices[device].instructions;
    if (node.points(ranges) == 0) {
      // A device with no share of the work still holds a partial sum of each sum that it takes part in.
      instructions.push_back({std::move(nothing), Lane::Compute, node.group, label + ", empty"});
    } else {
      SOYBEAN_ASSERT(compute.outputs.size() == node.outputs.size());
      instructions.push_back({std::move(compute), Lane::Compute, node.group, label});
    }
  }

  const Graph& graph_;
  const Plan& plan_;
  ShardedParameters sharded_;
  /// The node and input that first need each gathering of a sharded weight, from the next on.
  std::deque<std::pair<const Node*, size_t>> gatherings_;
  /// The range of each index, by group, device and index.
  std::vector<std::vector<std::vector<Range>>> ranges_;
  /// Each tensor's readers, and its tiles as they were written.
  std::vector<std::vector<Reader>> readers_;
  std::vector<Tiles> written_;
  Draft program_;
  ParameterLowering parameters_;
};

}  // namespace

Program lower_pass(const Graph& graph, const Plan& plan, const ParameterLayouts& parameters, const std::set<int>& keep,
                   bool only_updates, const std::vector<int>& wanted, const std::shared_ptr<RouteBook>& routes) {
  return Lowering(*RunGraph(graph, plan), plan, parameters, start_draft(plan, wanted, routes)).run(keep, only_updates);
}

}  // namespace soybean
