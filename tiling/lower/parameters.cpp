#include "tiling/lower/parameters.h"

#include <algorithm>
#include <optional>

#include "engine/core/error.h"

namespace soybean {
namespace {

/// `whole` with an empty box on each device that has one in `part`; nothing if they differ elsewhere.
std::optional<Layout> on_stage_of(Layout whole, const Layout& part) {
  for (size_t device = 0; device < whole.size(); ++device) {
    if (!part[device].empty() && part[device].in_order(whole[device].order()) != whole[device]) return std::nullopt;
    if (part[device].empty()) whole[device] = whole[device].none();
  }
  return whole;
}

}  // namespace

bool gathers_partials_locally(const Graph& graph, int parameter, bool sharded) {
  const ParameterGroup& own = graph.parameter_groups().at(parameter);
  const auto accumulates = [&](int id) {
    return graph.tensor(graph.nodes()[id].outputs.front()).kind == TensorKind::Accumulator;
  };
  if (sharded && std::ranges::any_of(own.nodes, accumulates)) return false;
  // A statistic that moves more than once in a pass has no one sum to gather.
  if (std::ranges::count(own.nodes, parameter, [&](int id) { return graph.nodes()[id].outputs.front(); }) > 1)
    return false;
  for (const int id : own.nodes) {
    const Node& node = graph.nodes()[id];
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (graph.enters_parameter_group(node, i) && graph.producer(node.inputs[i]).group == own.follows &&
          graph.written_access(node.inputs[i]).dims == own.access.dims)
        return true;
    }
  }
  return false;
}

ParameterLowering::ParameterLowering(const Graph& graph, Draft& program, const ParameterLayouts& layouts)
    : graph_(graph), program_(program) {
  std::map<std::string, int> unplaced;
  for (const auto& [id, group] : graph.parameter_groups()) unplaced[graph.tensor(id).name] = id;
  for (const ParameterLayout& stored : layouts) {
    const auto found = unplaced.find(stored.name);
    const int id = found != unplaced.end() && graph.tensor(found->second).shape == stored.shape ? found->second : -1;
    const Layout held = stored.sharded ? ShardedSum(program, stored.boxes).slices() : stored.boxes;
    const Tiles tiles = add_tiles(program, stored.name, Region::Persistent, held, stored.type);
    for (const int device : program.wanted) {
      program.devices[device].persistent.push_back(
          {id, stored.name, stored.shape, tiles[device].box, tiles[device].data});
      program.devices[device].persistent.back().is_frozen = stored.frozen;
    }
    if (id < 0) continue;
    tiles_[id] = tiles;
    layouts_[id] = &stored;
    unplaced.erase(found);
  }
  if (unplaced.empty()) return;
  throw InputError("parameter '{}' is not in the graph that trains, or has another shape there",
                   unplaced.begin()->first);
}

ShardedParameters ParameterLowering::sharded_in(const Graph& graph, const ParameterLayouts& layouts) {
  std::set<std::string> names;
  for (const ParameterLayout& stored : layouts) {
    if (stored.sharded) names.insert(stored.name);
  }
  std::set<int> ids;
  for (const auto& [id, own] : graph.parameter_groups()) {
    if (names.contains(graph.tensor(id).name)) ids.insert(id);
  }
  return {graph, std::move(ids)};
}

const ShardedSum& ParameterLowering::sharding_of(int parameter) {
  return shardings_.try_emplace(parameter, program_, layouts_.at(parameter)->boxes).first->second;
}

std::string ParameterLowering::label_of(const Node& node) const {
  return graph_.tensor(node.parameter).name + " " + node.op->name();
}

Transfer ParameterLowering::gradient_transfer(int parameter, int group) const {
  return {graph_.tensor(parameter).name + " gradient", group, Reduction::Sum, layouts_.at(parameter)->type};
}

Tiles ParameterLowering::read(int parameter, const Layout& layout, ElementType type, int group) {
  const Tiles& own = tiles_.at(parameter);
  Transfer transfer{graph_.tensor(parameter).name, std::max(group, graph_.parameter_groups().at(parameter).follows),
                    Reduction::Sum, type};
  const bool sharded = layouts_.at(parameter)->sharded;
  const bool has_mirror = layouts_.at(parameter)->mirrored && on_stage_of(layout_of(own), layout);
  if (has_mirror || (!sharded && same_elements(layout_of(own), layout)))
    return copy_locally(program_, transfer, own, layout);
  transfer.type = layouts_.at(parameter)->type;
  return convert(program_, transfer, sharded ? own : sharding_of(parameter).slices_of(own), layout, type);
}

ParameterLowering::Sum ParameterLowering::take(const Node& node, size_t i, const Tiles& entering) {
  if (!graph_.enters_parameter_group(node, i)) return sums_[node.inputs[i]];
  const Transfer transfer =
      gradient_transfer(node.parameter, std::max(node.group, graph_.producer(node.inputs[i]).group));
  const ParameterLayout& own = *layouts_.at(node.parameter);
  if (own.mirrored) {
    const std::optional<Layout> mirror = on_stage_of(own.boxes, layout_of(entering));
    if (!mirror) throw InputError("this graph reads parameter '{}' in other tiles than the planned one", own.name);
    return {copy_locally(program_, transfer, entering, *mirror), {}};
  }
  if (same_elements(own.boxes, layout_of(entering)) && gathers_partials_locally(graph_, node.parameter, own.sharded))
    return {copy_locally(program_, transfer, entering, own.boxes), {}};
  return {{}, convert(program_, transfer, entering, sharding_of(node.parameter).slices(), transfer.type)};
}

Tiles ParameterLowering::combine(const Node& node, const Tiles& a, const Tiles& b, Lane lane) {
  if (a.empty() || b.empty()) return a.empty() ? b : a;
  const Signature::Operand& output = node.signature.outputs().front();
  // Of a mirrored parameter, each stage has only its own readers' terms.
  Tiles sum = a;
  for (size_t device = 0; device < sum.size(); ++device) sum[device] = a[device].box.empty() ? b[device] : a[device];
  for (const int device : program_.wanted) {
    const Box& box = a[device].box;
    if (box.empty() || b[device].box.empty()) continue;
    if (!output.overwrites) {
      sum[device] = add_tile(program_.devices[device], graph_.tensor(node.outputs.front()).name, Region::Scratch, box,
                             node.binding.type);
    }
    Compute compute{node.op, graph_.tile(node, box),           {a[device].data, b[device].data}, {sum[device].data},
                    {},      static_cast<double>(box.volume())};
    if (!output.overwrites) compute.in_place = {output.in_place};
    program_.devices[device].instructions.push_back({std::move(compute), lane, node.group, label_of(node)});
  }
  return sum;
}

void ParameterLowering::lower_on_partials(const Node& node, const std::vector<Tiles>& entering) {
  SOYBEAN_ASSERT(node.inputs.size() == 2 && node.outputs.size() == 1);
  Sum a = take(node, 0, entering[0]);
  const Sum b = take(node, 1, entering[1]);
  if (const TensorInfo& first = graph_.tensor(node.inputs[0]); first.kind == TensorKind::Accumulator) {
    a = {add_tiles(program_, first.name, Region::Accumulators, layout_of(b.on_tiles)),
         add_tiles(program_, first.name, Region::Accumulators, layout_of(b.on_shards))};
  }
  sums_[node.outputs.front()] = {combine(node, a.on_tiles, b.on_tiles, Lane::Compute),
                                 combine(node, a.on_shards, b.on_shards, Lane::Transfer)};
}

void ParameterLowering::add(const Node& node, std::vector<Tiles> entering) {
  if (node.signature.runs_on_partials()) return lower_on_partials(node, entering);
  Queue*& queue = queue_of_[node.parameter];
  if (queue == nullptr) queue = &enqueue(node, entering);
  queue->waiting.push_back({&node, std::move(entering)});
  if (queue->scattered) run_waiting(*queue);
  if (node.outputs.front() == node.parameter) queue = nullptr;
}

ParameterLowering::Queue& ParameterLowering::enqueue(const Node& node, const std::vector<Tiles>& entering) {
  size_t i = 0;
  while (node.inputs.at(i) == node.parameter || graph_.tensor(node.inputs[i]).kind == TensorKind::State) ++i;
  // Sums over micro-batches are float32 until now.
  const Transfer transfer = gradient_transfer(node.parameter, node.group);
  const Sum taken = take(node, i, entering[i]);
  const Sum& gradient = sums_[node.inputs[i]] = {cast_locally(program_, transfer, taken.on_tiles),
                                                 cast_locally(program_, transfer, taken.on_shards)};
  const Tiles& values = tiles_.at(node.parameter);
  const ParameterLayout& own = *layouts_.at(node.parameter);
  const std::pair kind(Bucket::sharing_of(own.boxes), transfer.type);
  // If any tile is shared, the largest is.
  const auto largest = std::ranges::max_element(own.boxes, {}, &Box::volume);
  const bool alone = largest->volume() > kSmallTileElements || std::ranges::count(own.boxes, *largest) == 1 ||
                     own.sharded || !gradient.on_shards.empty();
  if (!alone && !open_.contains(kind)) open_[kind] = &queues_.emplace_back();
  Queue& queue = alone ? queues_.emplace_back() : *open_[kind];
  queue.bucket.type = transfer.type;
  queue.bucket.members.push_back(
      {graph_.tensor(node.parameter).name, node.group, own.boxes, own.sharded, values, gradient.on_tiles});
  queue.bucket.members.back().is_updated =
      std::ranges::any_of(graph_.parameter_groups().at(node.parameter).nodes,
                          [&](int id) { return graph_.nodes()[id].outputs.front() == node.parameter; });
  queue.tensors.emplace_back(node.parameter, node.inputs[i]);
  queue.on_shards = gradient.on_shards;
  if (!alone && queue.bucket.elements() < kBucketElements) return queue;
  if (!alone) open_.erase(kind);
  scatter(queue);
  return queue;
}

void ParameterLowering::flush() {
  for (const auto& [kind, queue] : std::exchange(open_, {})) {
    scatter(*queue);
    run_waiting(*queue);
  }
}

void ParameterLowering::scatter(Queue& queue) {
  queue.bucket.scatter(program_);
  queue.scattered = true;
  if (queue.tensors.size() > 1) return;

  Bucket::Member& only = queue.bucket.members.front();
  const Tiles& earlier = queue.on_shards;
  Sum& sum = sums_[queue.tensors.front().second] = {{}, only.gradient.empty() ? earlier : only.gradient};
  if (!only.gradient.empty() && !earlier.empty()) {
    sum.on_shards =
        add_tiles(program_, only.name + " gradient", Region::Scratch, layout_of(earlier), queue.bucket.type);
    for (const int device : program_.wanted) {
      if (earlier[device].box.empty()) continue;
      const LocalCopy both{{{BoxOp::run(nullptr, earlier[device].box.volume()), sum.on_shards[device].data,
                             only.gradient[device].data, earlier[device].data}}};
      program_.devices[device].instructions.push_back({both, Lane::Transfer, only.group, only.name + " sum"});
    }
  }
  for (size_t device = 0; device < only.shards.size(); ++device)
    only.shards[device].gradient = sum.on_shards[device].data;
}

void ParameterLowering::run_waiting(Queue& queue) {
  for (const Waiting& waiting : std::exchange(queue.waiting, {})) {
    const Node& node = *waiting.node;
    const auto member =
        std::ranges::find(queue.tensors, node.parameter, &std::pair<int, int>::first) - queue.tensors.begin();
    const std::vector<Shard>& shards = queue.bucket.members[member].shards;
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      // An output that overwrites nothing is a scalar, and each shard gives a partial sum of it.
      if (node.signature.outputs()[i].overwrites) continue;
      sums_[node.outputs[i]].on_shards =
          add_tiles(program_, graph_.tensor(node.outputs[i]).name, Region::Scratch, Layout(shards.size()));
    }
    const bool is_update = node.outputs.front() == node.parameter;
    const bool trains = is_update && graph_.tensor(node.parameter).learned;
    emit(trains, [&] {
      for (const int device : program_.wanted)
        emit_on_shard(waiting, device, shards[device], queue.bucket.lane(device));
    });
    queue.updates += is_update ? 1 : 0;
    queue.trains = queue.trains || trains;
  }
  if (queue.updates == 0 ||
      queue.updates != std::ranges::count(queue.bucket.members, true, &Bucket::Member::is_updated))
    return;
  queue.updates = 0;
  emit(queue.trains, [&] { queue.bucket.gather(program_); });
}

void ParameterLowering::emit(bool is_of_update, FunctionRef<void()> add_instructions) {
  const auto end_on = [&](int device) { return std::ssize(program_.devices[device].instructions); };
  if (!is_of_update) return add_instructions();
  for (const int device : program_.wanted) updates_[device].push_back({end_on(device), 0});
  add_instructions();
  for (const int device : program_.wanted) updates_[device].back().end = end_on(device);
}

void ParameterLowering::drop_all_but_updates() {
  for (const int index : program_.wanted) {
    DeviceProgram& device = program_.devices[index];
    std::vector<Instruction> all = std::exchange(device.instructions, {});
    std::vector<bool> is_used(device.buffers.size());
    for (const Range places : updates_[index]) {
      for (int64_t at = places.begin; at < places.end; ++at) {
        all[at].for_each_operand([&](Address address, bool /*written*/) { is_used[address.buffer] = true; });
        device.instructions.push_back(std::move(all[at]));
      }
    }
    for (size_t i = 0; i < is_used.size(); ++i) {
      if (!is_used[i] && device.buffers[i].region != Region::Persistent) device.buffers[i].count = 0;
    }
    device.inputs.clear();
    device.results.clear();
  }
}

Address ParameterLowering::state_on(int device, int tensor, const Shard& shard, bool is_master) {
  const auto [found, is_new] = states_.try_emplace({device, tensor});
  if (!is_new) return found->second;
  DeviceProgram& program = program_.devices[device];
  const TensorInfo& info = graph_.tensor(tensor);
  const std::string name = is_master ? master_of(info.name) : info.name;
  found->second = add_tile(program, name, Region::Persistent, shard.elements()).data;
  program.persistent.push_back({tensor, name, info.shape, shard.box, found->second, shard.part});
  return found->second;
}

void ParameterLowering::emit_on_shard(const Waiting& waiting, int device, const Shard& shard, Lane lane) {
  const Node& node = *waiting.node;
  DeviceProgram& program = program_.devices[device];
  const Box elements = shard.elements();
  const bool has_master =
      node.outputs.front() == node.parameter && layouts_.at(node.parameter)->type != ElementType::Float32;
  Compute compute{node.op, graph_.tile(node, elements),
                  {},      {},
                  {},      static_cast<double>(elements.volume()) * node.signature.flops_per_point()};
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    const TensorInfo& info = graph_.tensor(node.inputs[i]);
    if (info.kind == TensorKind::State || (has_master && node.inputs[i] == node.parameter)) {
      compute.inputs.push_back(state_on(device, node.inputs[i], shard, info.kind != TensorKind::State));
    } else if (!node.signature.inputs()[i].open) {
      compute.inputs.push_back(waiting.entering[i][device].data);
    } else {
      compute.inputs.push_back(node.inputs[i] == node.parameter ? shard.values : shard.gradient);
    }
  }

  LocalCopy zeros;
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    if (const Signature::Operand& output = node.signature.outputs()[i]; output.overwrites) {
      compute.outputs.push_back(compute.inputs[output.in_place]);
      continue;
    }
    compute.outputs.push_back(sums_[node.outputs[i]].on_shards[device].data);
    zeros.steps.push_back({BoxOp::run(nullptr, 1), compute.outputs.back(), {}, {}});
  }
  if (has_master) {
    SOYBEAN_ASSERT(compute.tile.type == layouts_.at(node.parameter)->type);
    compute.outputs.push_back(shard.values);
    compute.tile.outputs.push_back(elements);
  }
  if (!elements.empty()) {
    program.instructions.push_back({std::move(compute), lane, node.group, label_of(node)});
  } else if (!zeros.steps.empty()) {
    program.instructions.push_back({std::move(zeros), lane, node.group, label_of(node) + ", empty"});
  }
}

std::vector<Tiles> ParameterLowering::partials_of(int tensor) const {
  const auto found = sums_.find(tensor);
  if (found == sums_.end()) return {};
  std::vector<Tiles> parts = {found->second.on_tiles, found->second.on_shards};
  std::erase_if(parts, [](const Tiles& part) { return part.empty(); });
  return parts;
}

}  // namespace soybean
