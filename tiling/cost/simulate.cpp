#include "tiling/cost/simulate.h"

#include <algorithm>
#include <deque>
#include <map>

#include "engine/core/error.h"
#include "tiling/lower/durations.h"

namespace soybean {
namespace {

double Usage::*use_of(const Instruction& instruction) {
  if (instruction.is_transfer()) return &Usage::transfers;
  if (instruction.kernels().empty()) return &Usage::others;
  const Compute& kernel = instruction.kernels().front();
  const Work::Kind kind = kernel.op->work(kernel.tile, kernel.flops, DeviceKind::Gpu).kind;
  return kind == Work::Kind::Other       ? &Usage::others
         : kind == Work::Kind::Attention ? &Usage::attention
                                         : &Usage::products;
}

class Simulation {
 public:
  Simulation(const Program& program, const Machine& machine, int groups, int skipped, int window)
      : program_(program),
        machine_(machine),
        skipped_(skipped),
        window_(window),
        devices_(program.devices.size()),
        pass_ends_(program.first_samples.size()) {
    for (DeviceState& device : devices_)
      device.timeline.kernels = device.timeline.per_group = std::vector<double>(groups);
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
    double period = skipped_ > 0 ? (pass_ends_[window_] - pass_ends_[0]) / window_ : 0;
    for (const DeviceState& device : devices_) {
      slowest.transfers = std::max(slowest.transfers, device.transfers);
      slowest.usage.push_back(device.usage);
      const Usage& first = device.first_pass;
      period = std::max({period, first.busy() + (machine_.overlap ? 0 : first.transfers), first.transfers});
    }
    slowest.seconds += skipped_ * period;
    for (const DeviceState& device : devices_) {
      std::ranges::transform(slowest.kernels, device.timeline.kernels, slowest.kernels.begin(),
                             [](double a, double b) { return std::max(a, b); });
    }
    return slowest;
  }

 private:
  struct DeviceState {
    /// When each instruction played so far ended.
    std::vector<double> ends;
    std::array<double, 2> lane_free{};
    /// When each peer reached the transfers with this device that it has not yet played.
    std::map<int, std::deque<double>> arrivals;
    bool announced = false;
    int last_transfer_group = 0;
    Timeline timeline;
    int64_t transfers = 0;
    Usage usage;
    Usage first_pass;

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

    std::vector<Leg> legs = legs_of(instruction, device);
    std::erase_if(legs, [&](const Leg& leg) { return program_.devices[leg.peer].omitted; });
    if (!legs.empty() && !std::exchange(state.announced, true)) {
      for (const auto& [peer, bytes] : legs) devices_[peer].arrivals[device].push_back(start);
      return true;
    }
    if (std::any_of(legs.begin(), legs.end(), [&](const auto& leg) { return state.arrivals[leg.peer].empty(); }))
      return false;
    for (const auto& [peer, bytes] : legs) {
      start = std::max(start, state.arrivals[peer].front());
      state.arrivals[peer].pop_front();
    }
    state.announced = false;

    const double end = start + seconds_of(instruction, device, program_, machine_);
    if (lane == 0 && instruction.wait >= 0) state.pass_time(start, instructions[instruction.wait].group);
    if (lane == 0) state.pass_time(end, instruction.group);
    count(instruction, lane, end - start, state);
    pass_ends_[instruction.pass] = std::max(pass_ends_[instruction.pass], end);
    if (lane == 1) state.last_transfer_group = instruction.group;
    state.ends.push_back(state.lane_free[lane] = end);
    return true;
  }

  void count(const Instruction& instruction, size_t lane, double seconds, DeviceState& state) const {
    const int times = instruction.pass == 0 ? 1 + skipped_ : 1;
    Usage own;
    own.*(lane == 0 ? use_of(instruction) : &Usage::transfers) = seconds;
    state.usage.add(own, times);
    if (instruction.pass == 0) state.first_pass.add(own, 1);
    if (instruction.is_transfer()) state.transfers += times;
    if (!instruction.is_transfer()) state.timeline.kernels[instruction.group] += times * seconds;
  }

  const Program& program_;
  const Machine& machine_;
  int skipped_;
  int window_;
  std::vector<DeviceState> devices_;
  std::vector<double> pass_ends_;
};

}  // namespace

void Usage::add(const Usage& more, double times) {
  for (const auto part : {&Usage::products, &Usage::attention, &Usage::others, &Usage::transfers})
    this->*part += times * more.*part;
}

Timeline simulate(const Program& program, const Machine& machine, int groups, int skipped, int window) {
  return Simulation(program, machine, groups, skipped, window).run();
}

}  // namespace soybean
