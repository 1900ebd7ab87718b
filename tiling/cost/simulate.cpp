#include "tiling/cost/simulate.h"

#include <deque>
#include <map>

#include "engine/core/error.h"

namespace soybean {
namespace {

/// The bytes that a transfer sends to, and receives from, each peer.
using Legs = std::map<int, std::array<double, 2>>;

Legs legs_of(const Instruction& instruction, int device) {
  Legs legs;
  if (const auto* collective = std::get_if<Collective>(&instruction.action)) {
    const auto each = static_cast<double>(collective_bytes(collective->kind, 2, collective->count, instruction.type));
    for (const int peer : collective->group) {
      if (peer != device) legs[peer] = {each, each};
    }
  } else if (const auto* exchange = std::get_if<SendRecv>(&instruction.action)) {
    for (const SendRecv::Message& message : exchange->sends)
      legs[message.peer][0] = static_cast<double>(message.count * element_bytes(instruction.type));
    for (const SendRecv::Message& message : exchange->receives)
      legs[message.peer][1] = static_cast<double>(message.count * element_bytes(instruction.type));
  }
  return legs;
}

class Simulation {
 public:
  Simulation(const Program& program, const Machine& machine, int groups)
      : program_(program), machine_(machine), devices_(program.devices.size()) {
    for (DeviceState& device : devices_) device.timeline.per_group.resize(groups);
  }

  Timeline run() {
    for (bool moved = true; moved;) {
      moved = false;
      for (int device = 0; device < std::ssize(devices_); ++device) {
        while (advance(device)) moved = true;
      }
    }
    Timeline slowest;
    for (size_t device = 0; device < devices_.size(); ++device) {
      DeviceState& state = devices_[device];
      SOYBEAN_ASSERT(state.ends.size() == program_.devices[device].instructions.size());
      state.pass_time(state.lane_free[1], state.last_transfer_group);
      if (state.timeline.seconds >= slowest.seconds) slowest = state.timeline;
    }
    for (const DeviceProgram& device : program_.devices)
      slowest.transfers = std::max(slowest.transfers, device.transfers());
    return slowest;
  }

 private:
  struct DeviceState {
    /// Of the instructions played so far.
    std::vector<double> ends;
    std::array<double, 2> lane_free{};
    /// When each peer reached the transfers with this device that it has not yet played.
    std::map<int, std::deque<double>> arrivals;
    bool announced = false;
    int last_transfer_group = 0;
    Timeline timeline;

    void pass_time(double until, int group) {
      timeline.per_group[group] += std::max(until - timeline.seconds, 0.0);
      timeline.seconds = std::max(until, timeline.seconds);
    }
  };

  /// Plays the device's next instruction, unless it is done or a peer has yet to arrive.
  bool advance(int device) {
    DeviceState& state = devices_[device];
    const std::vector<Instruction>& instructions = program_.devices[device].instructions;
    if (state.ends.size() == instructions.size()) return false;
    const Instruction& instruction = instructions[state.ends.size()];
    const size_t lane = machine_.overlap && instruction.lane == Lane::Transfer ? 1 : 0;
    double start = std::max(state.lane_free[lane], instruction.wait >= 0 ? state.ends[instruction.wait] : 0);

    const Legs legs = legs_of(instruction, device);
    if (!legs.empty() && !std::exchange(state.announced, true)) {
      for (const auto& [peer, bytes] : legs) devices_[peer].arrivals[device].push_back(start);
      return true;
    }
    if (std::any_of(legs.begin(), legs.end(), [&](const auto& leg) { return state.arrivals[leg.first].empty(); }))
      return false;
    for (const auto& [peer, bytes] : legs) {
      start = std::max(start, state.arrivals[peer].front());
      state.arrivals[peer].pop_front();
    }
    state.announced = false;

    const double end = start + (legs.empty() ? local_seconds(instruction) : transfer_seconds(legs, device));
    if (lane == 0 && instruction.wait >= 0) state.pass_time(start, instructions[instruction.wait].group);
    if (lane == 0) state.pass_time(end, instruction.group);
    if (lane == 1) state.last_transfer_group = instruction.group;
    state.ends.push_back(state.lane_free[lane] = end);
    return true;
  }

  double local_seconds(const Instruction& instruction) const {
    const Processor& processor = machine_.processor;
    // The parts of a batch, and copies of runs, share a launch.
    double seconds = processor.kernel_latency;
    const auto add = [&](Work work) { seconds += processor.seconds(work) - processor.kernel_latency; };
    for (const Compute& compute : instruction.kernels())
      add(compute.op->work(compute.tile, compute.flops, processor.kind));
    if (!instruction.kernels().empty()) return seconds;
    for (const LocalCopy::Step& step : std::get<LocalCopy>(instruction.action).steps) {
      const int operands = 1 + (step.first.buffer >= 0 ? 1 : 0) + (step.second.buffer >= 0 ? 1 : 0);
      add({0, static_cast<double>(operands * step.op.row_count() * step.op.length * element_bytes(instruction.type))});
    }
    const auto& copy = std::get<LocalCopy>(instruction.action);
    return seconds +
           (copy.only_copies_runs() ? 0 : static_cast<double>(copy.steps.size() - 1) * processor.kernel_latency);
  }

  double transfer_seconds(const Legs& legs, int device) const {
    double latency = 0;
    std::array<double, 2> busy{};
    for (const auto& [peer, bytes] : legs) {
      const Crossing& crossing = machine_.crossings[parting_cut(program_.cuts, device, peer)];
      latency = std::max(latency, crossing.latency);
      for (const size_t way : {0, 1}) busy[way] += bytes[way] / crossing.bandwidth;
    }
    return latency + std::max(busy[0], busy[1]);
  }

  const Program& program_;
  const Machine& machine_;
  std::vector<DeviceState> devices_;
};

}  // namespace

Timeline simulate(const Program& program, const Machine& machine, int groups) {
  return Simulation(program, machine, groups).run();
}

}  // namespace soybean
