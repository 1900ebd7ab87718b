#include "tiling/lower/lower.h"

#include <map>

#include "engine/core/error.h"
#include "engine/program/fuse.h"
#include "engine/program/memory_plan.h"
#include "tiling/lower/conversion.h"
#include "tiling/lower/updates.h"

namespace soybean {
namespace {

class Lowering {
 public:
  Lowering(const Graph& graph, const Plan& plan, const std::set<int>& keep)
      : graph_(graph), plan_(plan), keep_(keep), readers_(graph.tensors().size()), written_(graph.tensors().size()) {
    SOYBEAN_ASSERT(plan.splits.size() == graph.groups().size());
    program_.cuts = plan.cuts;
    program_.devices.resize(plan.devices());
    for (size_t group = 0; group < plan.splits.size(); ++group) {
      auto& ranges = ranges_.emplace_back();
      for (int device = 0; device < plan.devices(); ++device) {
        ranges.push_back(index_ranges(graph.groups()[group].indices, plan.splits[group], plan.cuts, device));
      }
    }
    for (const Node& node : graph.nodes()) {
      for (size_t i = 0; i < node.inputs.size(); ++i) reader_of(node.inputs[i], node.group, node.binding.inputs[i]);
    }
    for (const Update& update : graph.updates()) {
      reader_of(update.parameter, graph.nodes()[graph.tensor(update.gradient).producer].group,
                graph.written_access(update.gradient));
    }
  }

  Program run() && {
    for (const int parameter : graph_.tensors_of(TensorKind::Parameter)) place_parameter(parameter);
    for (const int input : graph_.tensors_of(TensorKind::Input)) place_input(input);
    UpdateLowering updates(graph_, program_);
    auto update = graph_.updates().begin();
    for (int node = 0; node < std::ssize(graph_.nodes()); ++node) {
      lower_node(graph_.nodes()[node]);
      for (; update != graph_.updates().end() && update->after == node + 1; ++update) {
        Tiles& gradient = written_[update->gradient];
        gradient = updates.add(*update, readers_[update->parameter].front().copies, gradient);
      }
    }
    updates.finish();
    for (const int result : graph_.results()) publish(result, written_[result], &DeviceProgram::results);
    for (const int value : keep_) publish(value, written_[value], &DeviceProgram::kept);
    for (DeviceProgram& device : program_.devices) fuse(device);
    return std::move(program_);
  }

 private:
  /// One way that a group reads a tensor. Each gets its own conversion, as the planner counts them.
  struct Reader {
    int group;
    const Access* access;
    Tiles copies;
  };

  Reader& reader_of(int tensor, int group, const Access& access) {
    for (Reader& reader : readers_[tensor]) {
      if (reader.group == group && *reader.access == access) return reader;
    }
    return readers_[tensor].emplace_back(Reader{group, &access, {}});
  }

  Layout layout(int group, const Access& access) const {
    Layout boxes;
    for (const std::vector<Range>& ranges : ranges_[group]) boxes.push_back(access.box(ranges));
    return boxes;
  }

  Tiles add_tiles(int tensor, Region region, const Layout& boxes) {
    Tiles tiles;
    for (size_t device = 0; device < boxes.size(); ++device) {
      tiles.push_back(add_tile(program_.devices[device], graph_.tensor(tensor).name, region, boxes[device]));
    }
    return tiles;
  }

  void publish(int tensor, const Tiles& tiles, std::vector<Placement> DeviceProgram::*list) {
    const TensorInfo& info = graph_.tensor(tensor);
    for (size_t device = 0; device < tiles.size(); ++device) {
      if (list == &DeviceProgram::inputs && tiles[device].box.empty()) continue;
      (program_.devices[device].*list)
          .push_back({tensor, info.name, info.shape, tiles[device].box, tiles[device].data});
    }
  }

  void place_parameter(int parameter) {
    std::vector<Reader>& readers = readers_[parameter];
    if (readers.size() != 1 || readers.front().access->has_window()) {
      throw InputError("parameter '{}' must be read by exactly one op, and not through a window",
                       graph_.tensor(parameter).name);
    }
    readers.front().copies =
        add_tiles(parameter, Region::Persistent, layout(readers.front().group, *readers.front().access));
    publish(parameter, readers.front().copies, &DeviceProgram::persistent);
  }

  void place_input(int input) {
    std::map<Layout, Tiles> loaded;
    for (Reader& reader : readers_[input]) {
      const Layout boxes = layout(reader.group, *reader.access);
      if (!loaded.contains(boxes))
        publish(input, loaded[boxes] = add_tiles(input, Region::Input, boxes), &DeviceProgram::inputs);
      reader.copies = loaded[boxes];
    }
  }

  void lower_node(const Node& node) {
    std::vector<const Tiles*> inputs;
    for (size_t i = 0; i < node.inputs.size(); ++i)
      inputs.push_back(&reader_of(node.inputs[i], node.group, node.binding.inputs[i]).copies);
    if (const Signature::Operand& first = node.signature.outputs().front(); first.alias) {
      written_[node.outputs.front()] = *inputs[first.in_place];
    } else {
      for (size_t i = 0; i < node.outputs.size(); ++i) {
        written_[node.outputs[i]] =
            add_tiles(node.outputs[i], Region::Scratch, layout(node.group, node.binding.outputs[i]));
      }
      for (int device = 0; device < plan_.devices(); ++device) emit_tile(node, inputs, device);
    }
    // Converting at once lets the transfer overlap whatever is computed before the reader runs.
    for (const int output : node.outputs) {
      for (Reader& reader : readers_[output]) {
        const Transfer transfer{graph_.tensor(output).name, std::max(reader.group, node.group),
                                graph_.reduction(output)};
        reader.copies = convert(program_, transfer, written_[output], layout(reader.group, *reader.access));
      }
    }
  }

  void emit_tile(const Node& node, const std::vector<const Tiles*>& inputs, int device) {
    const std::vector<Range>& ranges = ranges_[node.group][device];
    Compute compute{node.op, graph_.tile(node, ranges), {}, {}, {}, node.flops(ranges)};
    for (const Tiles* input : inputs) compute.inputs.push_back((*input)[device].data);
    LocalCopy nothing;
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      const TileAt& output = written_[node.outputs[i]][device];
      if (output.box.empty()) continue;
      compute.outputs.push_back(output.data);
      compute.in_place.push_back(node.signature.outputs()[i].in_place);
      nothing.steps.push_back({BoxOp::run(nullptr, output.box.volume()), output.data, {}, {}});
      nothing.steps.back().op.fill = identity_of(node.signature.outputs()[i].reduction);
    }
    if (compute.outputs.empty()) return;

    const std::string label = graph_.groups()[node.group].layer + " " + node.op->name();
    std::vector<Instruction>& instructions = program_.devices[device].instructions;
    if (node.points(ranges) == 0) {
      // A device with no share of the work still holds an addend of each sum that it takes part in.
      instructions.push_back({std::move(nothing), Lane::Compute, node.group, label + ", empty"});
    } else {
      SOYBEAN_ASSERT(compute.outputs.size() == node.outputs.size());
      instructions.push_back({std::move(compute), Lane::Compute, node.group, label});
    }
  }

  const Graph& graph_;
  const Plan& plan_;
  const std::set<int>& keep_;
  /// By group, device and index.
  std::vector<std::vector<std::vector<Range>>> ranges_;
  /// The rest are by tensor.
  std::vector<std::vector<Reader>> readers_;
  std::vector<Tiles> written_;

  Program program_;
};

}  // namespace

Program lower(const Graph& graph, const Plan& plan, const std::set<int>& keep) {
  Program program = Lowering(graph, plan, keep).run();
  for (DeviceProgram& device : program.devices) plan_memory(device);
  return program;
}

Program lower_for_timing(const Graph& graph, const Plan& plan) {
  Program program = Lowering(graph, plan, {}).run();
  for (DeviceProgram& device : program.devices) order_by_buffers(device);
  return program;
}

}  // namespace soybean
