#include "tiling/cost/group_memory.h"

#include <algorithm>
#include <map>
#include <set>

namespace soybean {
namespace {

/// The tensor whose memory a view lies in.
int viewed_tensor(const Graph& graph, int id) {
  while (graph.tensor(id).producer >= 0 && graph.producer(id).signature.outputs().front().alias)
    id = graph.producer(id).inputs.front();
  return id;
}

std::vector<Range> busiest_ranges(const Group& group, const Split& split, const Cuts& cuts, const Shares& shares) {
  return index_ranges(group.indices, split, cuts, busiest_device(split, cuts, shares), shares);
}

/// What a group's largest op reads and writes at once.
int64_t working_bytes(const Graph& graph, const Plan& plan, int group) {
  const Group& info = graph.groups()[group];
  const std::vector<Range> ranges = busiest_ranges(info, plan.splits[group], plan.cuts, plan.shares);
  int64_t most = 0;
  for (const int id : info.nodes) {
    for (const Access& access : graph.nodes()[id].binding.outputs)
      most = std::max(most, 2 * access.box(ranges).volume() * element_bytes(access.type));
  }
  return most;
}

}  // namespace

GroupMemory::GroupMemory(const Graph& graph, const Plan& plan)
    : graph_(graph), plan_(plan), keepers_(graph.tensors().size(), -1) {
  std::set<std::pair<int, int>> read_later;
  for (const Node& node : graph.nodes()) {
    if (!node.backward || node.parameter >= 0 || plan.recomputed.contains(node.group)) continue;
    for (const int input : node.inputs) read_later.emplace(node.group, input);
  }
  std::set<int> counted;
  for (const Node& node : graph.nodes()) {
    for (const std::vector<int>* operands : {&node.inputs, &node.outputs}) {
      for (const int id : *operands) {
        const int held = viewed_tensor(graph, id);
        if (!node.backward && graph.tensor(held).kind == TensorKind::Value && read_later.contains({node.group, id}) &&
            counted.insert(held).second)
          keepers_[id] = node.group;
      }
    }
  }
}

std::vector<Buffer> GroupMemory::buffers(int group, const Split& split, const Cuts& cuts) const {
  const Group& info = graph_.groups()[group];
  const std::vector<Range> ranges = busiest_ranges(info, split, cuts, plan_.shares);
  std::vector<Buffer> all;
  std::set<int> seen;
  const auto add_operand = [&](int id, const Access& access) {
    const TensorInfo& tensor = graph_.tensor(id);
    const bool is_fed = tensor.kind == TensorKind::Input || tensor.kind == TensorKind::Constant;
    if ((is_fed || keepers_[id] == group) && seen.insert(id).second)
      all.push_back(
          {tensor.name, is_fed ? Region::Input : Region::Scratch, access.box(ranges).volume(), tensor.element});
  };
  for (const int id : info.nodes) {
    const Node& node = graph_.nodes()[id];
    if (node.backward) break;
    for (size_t i = 0; i < node.inputs.size(); ++i) add_operand(node.inputs[i], node.binding.inputs[i]);
    for (size_t i = 0; i < node.outputs.size(); ++i) add_operand(node.outputs[i], node.binding.outputs[i]);
  }
  for (const int parameter : info.parameters) {
    const ParameterGroup& own = graph_.parameter_groups().at(parameter);
    const std::string& name = graph_.tensor(parameter).name;
    const int64_t tile = own.access.box(ranges).volume();
    const int copies = count_copies(own.access, split, cuts);
    const int64_t shard = divide_up(tile, copies);
    const int64_t held = plan_.sharded.contains(group) ? shard : tile;
    all.push_back({name, Region::Persistent, held, own.access.type});
    if (own.nodes.empty()) continue;
    if (own.access.type != ElementType::Float32) all.push_back({master_of(name), Region::Persistent, shard});
    for (const int input : graph_.nodes()[own.nodes.back()].inputs) {
      if (graph_.tensor(input).kind == TensorKind::State)
        all.push_back({graph_.tensor(input).name, Region::Persistent, shard});
    }
    // A gradient waits if it is summed over devices or micro-batches, or if its norm comes first.
    if (copies > 1 || own.nodes.size() > 1)
      all.push_back({name + " gradient", Region::Accumulators, held, own.access.type});
  }
  return all;
}

int64_t GroupMemory::bytes(int group, const Split& split, const Cuts& cuts) const {
  int64_t sum = 0;
  for (const Buffer& buffer : buffers(group, split, cuts)) sum += buffer.count * element_bytes(buffer.type);
  return sum;
}

GroupMemory::Held GroupMemory::held(int group) const {
  Held sum;
  for (const Buffer& buffer : buffers(group, plan_.splits[group], plan_.cuts)) {
    const bool lasts = buffer.region == Region::Persistent || buffer.region == Region::Accumulators;
    (lasts ? sum.lasting : sum.of_pass) += static_cast<double>(buffer.bytes());
  }
  return sum;
}

Footprint GroupMemory::footprint(int input_slots, int in_flight) const {
  // The busiest device of each stage, as a program that has only buffers.
  std::map<int, Program> stages;
  // Each stage's scratch that its groups so far keep, and the peak of that with any one group's working bytes.
  std::map<int, int64_t> kept;
  std::map<int, int64_t> peaks;
  const StageNumbers numbers(plan_);
  const int count = plan_.stages();
  for (int group = 0; group < std::ssize(plan_.splits); ++group) {
    const int own = numbers.of_group(group);
    for (int stage = std::max(own, 0); stage < (own < 0 ? count : own + 1); ++stage) {
      stages[stage].devices.resize(1);
      for (Buffer& buffer : buffers(group, plan_.splits[group], plan_.cuts)) {
        if (buffer.region == Region::Scratch) kept[stage] += buffer.bytes();
        stages[stage].devices[0].buffers.push_back(std::move(buffer));
      }
      peaks[stage] = std::max(peaks[stage], kept[stage] + working_bytes(graph_, plan_, group));
    }
  }
  Footprint fullest;
  for (auto& [stage, program] : stages) {
    std::map<Region, int64_t> ends;
    for (Buffer& buffer : program.devices[0].buffers) {
      buffer.offset = ends[buffer.region];
      ends[buffer.region] += buffer.bytes();
    }
    Footprint own = measure_footprint({&program, 1}, input_slots);
    // One pass is at its peak, and the others under way hold what they keep.
    own.bytes += (in_flight - 2) * kept[stage] + peaks[stage];
    if (own.bytes >= fullest.bytes) fullest = std::move(own);
  }
  fullest.per_device.assign(plan_.devices_used(), fullest.bytes);
  fullest.lasting.resize(plan_.devices_used(), int64_t{fullest.lasting.front()});
  return fullest;
}

}  // namespace soybean
