#include "tiling/lower/durations.h"

#include <algorithm>

namespace soybean {
namespace {

double local_seconds(const Instruction& instruction, const Processor& processor) {
  // The parts of a batch, and copies of runs, share a launch.
  double seconds = processor.kernel_latency;
  const auto add = [&](Work work) { seconds += processor.seconds(work) - processor.kernel_latency; };
  for (const Compute& compute : instruction.kernels())
    add(compute.op->work(compute.tile, compute.flops, processor.kind));
  if (!instruction.kernels().empty()) return seconds;
  const auto& copy = std::get<LocalCopy>(instruction.action);
  for (const LocalCopy::Move& step : copy.steps) {
    const int operands = 1 + (step.first.buffer >= 0 ? 1 : 0) + (step.second.buffer >= 0 ? 1 : 0);
    add({0, static_cast<double>(operands * step.op.row_count() * step.op.length * element_bytes(instruction.type))});
  }
  return seconds +
         (copy.only_copies_runs() ? 0 : static_cast<double>(copy.steps.size() - 1) * processor.kernel_latency);
}

}  // namespace

std::vector<Leg> legs_of(const Instruction& instruction, int device) {
  std::vector<Leg> legs;
  const auto bytes = [&](int64_t count) { return static_cast<double>(count * element_bytes(instruction.type)); };
  if (const auto* collective = std::get_if<Collective>(&instruction.action)) {
    const auto each = static_cast<double>(collective_bytes(collective->kind, 2, collective->count, instruction.type));
    for (const int peer : collective->group) {
      if (peer != device) legs.push_back({peer, {each, each}});
    }
  } else if (const auto* exchange = std::get_if<SendRecv>(&instruction.action)) {
    for (const SendRecv::Message& message : exchange->sends) legs.push_back({message.peer, {bytes(message.count), 0}});
    for (const SendRecv::Message& message : exchange->receives) {
      const auto found = std::ranges::find(legs, message.peer, &Leg::peer);
      (found != legs.end() ? *found : legs.emplace_back(Leg{message.peer})).bytes[1] = bytes(message.count);
    }
  }
  return legs;
}

double seconds_of(const Instruction& instruction, int device, const Program& program, const Machine& machine) {
  if (!instruction.is_transfer()) return local_seconds(instruction, machine.of(device));
  const std::vector<Leg> legs = legs_of(instruction, device);
  const int width = program.devices_per_stage;
  // While one stage passes a value to another, its neighbours leave it the link.
  const bool is_alone = width > 0 && std::ranges::all_of(legs, [&](const Leg& leg) {
                          return leg.peer / width == legs[0].peer / width && leg.peer / width != device / width;
                        });
  double latency = 0;
  std::array<double, 2> busy{};
  for (const Leg& leg : legs) {
    const Crossing& crossing = machine.between(program.cuts, device, leg.peer);
    const double bandwidth = crossing.bandwidth * (is_alone ? std::max(crossing.sharers / width, 1) : 1);
    latency = std::max(latency, crossing.latency);
    for (const size_t way : {0, 1}) busy[way] += leg.bytes[way] / bandwidth;
  }
  return machine.transfer_seconds(latency, std::max(busy[0], busy[1]));
}

}  // namespace soybean
