#include "tiling/lower/interleave.h"

#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <queue>
#include <tuple>
#include <utility>

#include "engine/core/error.h"
#include "tiling/lower/durations.h"

namespace soybean {
namespace {

bool outlives_pass(const Buffer& buffer) {
  return buffer.region == Region::Persistent || buffer.region == Region::Accumulators;
}

/// One pass on one device.
struct Strand {
  const DeviceProgram* program = nullptr;
  /// Each of its buffers' numbers in the whole program.
  std::vector<int> buffers;
  /// For each buffer that outlives it, by that number: just past its last use, and its last write.
  std::map<int, std::array<size_t, 2>> last;
  /// The first answer from a later stage, where its backward pass starts; and just past its last transfer.
  size_t turn = 0;
  /// Just past what it sends to earlier stages before it has received anything, such as an embedding's rows.
  size_t opening = 0;
  size_t tail = 0;
  /// When each instruction that has been scheduled ends.
  std::vector<double> ends;
  double latest_start = 0;
  bool queued = false;
  /// Whether its head is a transfer that lacks only its peers.
  bool waits_for_peers = false;

  bool done() const { return ends.size() == program->instructions.size(); }
  /// Whether no other device waits for the rest of it, which can therefore fill any gap.
  bool is_in_tail() const { return ends.size() >= tail; }
  const Instruction& head() const { return program->instructions[ends.size()]; }
};

class Interleaving {
 public:
  Interleaving(const std::vector<const Program*>& passes, const Plan& plan)
      : machine_(
            plan.machine.value_or(Machine{{DeviceKind::Gpu, 1, 1e30}, std::vector(plan.cuts.size(), Crossing{1e30})})),
        window_(passes_in_flight(plan)),
        stages_(plan),
        is_one_for_each_stage_(window_ == plan.stages()),
        program_{plan.cuts, std::vector<DeviceProgram>(plan.devices_used()), passes.front()->tiers},
        devices_(program_.devices.size()) {
    program_.devices_per_stage = plan.devices_used() / plan.stages();
    for (size_t device = 0; device < devices_.size(); ++device) {
      // The last pass has all that the others keep, in the same order, and then the optimizer's state.
      const DeviceProgram& fullest = passes.back()->devices[device];
      DeviceProgram& whole = program_.devices[device];
      whole.omitted = fullest.omitted;
      std::map<Region, std::vector<int>> shared;
      for (const Buffer& buffer : fullest.buffers) {
        if (!outlives_pass(buffer)) continue;
        shared[buffer.region].push_back(static_cast<int>(whole.buffers.size()));
        whole.buffers.push_back(buffer);
      }
      for (const Program* pass : passes) add_strand(device, pass->devices[device], shared);
      add_placements(device, &DeviceProgram::persistent);
    }
  }

  Program run() && {
    for (int device = 0; device < std::ssize(devices_); ++device) wake(device);
    while (!queue_.empty()) {
      const auto [time, order, pass, device] = queue_.top();
      queue_.pop();
      strand(device, pass).queued = false;
      try_head(device, pass, time);
    }
    for (const DeviceState& device : devices_) SOYBEAN_ASSERT(device.oldest == std::ssize(device.strands));
    return std::move(program_);
  }

 private:
  struct DeviceState {
    std::vector<Strand> strands;
    /// The first pass that is not done.
    int oldest = 0;
    std::array<double, 2> lane_free{};
    double latest_start = 0;
  };

  Strand& strand(int device, int pass) { return devices_[device].strands[pass]; }

  /// The least goes first. As under 1F1B, a stage runs ahead by a forward pass for each stage after it.
  int urgency(int device, int pass) {
    const Strand& own = strand(device, pass);
    if (own.ends.size() < own.opening) return -1;
    if (own.ends.size() >= own.turn) return own.is_in_tail() ? 2 : 1;
    return is_one_for_each_stage_ && pass < devices_[device].oldest + window_ - stages_.of_device(device) ? 0 : 1;
  }

  size_t lane_of(const Instruction& instruction) const {
    return machine_.overlap && instruction.lane == Lane::Transfer ? 1 : 0;
  }

  void add_strand(size_t device, const DeviceProgram& part, std::map<Region, std::vector<int>>& shared) {
    DeviceProgram& whole = program_.devices[device];
    Strand& added = devices_[device].strands.emplace_back();
    added.program = &part;
    std::map<Region, size_t> seen;
    for (const Buffer& buffer : part.buffers) {
      if (outlives_pass(buffer)) {
        added.buffers.push_back(shared[buffer.region].at(seen[buffer.region]++));
        SOYBEAN_ASSERT(whole.buffers[added.buffers.back()].count == buffer.count);
      } else {
        added.buffers.push_back(static_cast<int>(whole.buffers.size()));
        whole.buffers.push_back(buffer);
      }
    }
    bool has_received = false;
    bool has_sent_on = false;
    for (size_t at = 0; at < part.instructions.size(); ++at) {
      if (part.instructions[at].is_transfer()) added.tail = at + 1;
      for (const Leg& leg : legs_of(part.instructions[at], static_cast<int>(device))) {
        const int later_by = stages_.of_device(leg.peer) - stages_.of_device(static_cast<int>(device));
        has_received = has_received || (later_by != 0 && leg.bytes[1] > 0);
        if (later_by < 0 && !has_received) added.opening = at + 1;
        if (later_by <= 0) continue;
        if (added.turn == 0 && has_sent_on && leg.bytes[1] > 0) added.turn = at;
        has_sent_on = has_sent_on || leg.bytes[0] > 0;
      }
      part.instructions[at].for_each_operand([&](Address address, bool written) {
        if (!outlives_pass(part.buffers[address.buffer])) return;
        std::array<size_t, 2>& last = added.last[added.buffers[address.buffer]];
        last = {at + 1, written ? at + 1 : last[1]};
      });
    }
    for (const auto list : {&DeviceProgram::inputs, &DeviceProgram::results, &DeviceProgram::kept})
      add_placements(device, list);
  }

  /// Adds the placements of the device's latest strand to the whole program.
  void add_placements(size_t device, std::vector<Placement> DeviceProgram::*list) {
    const std::vector<Strand>& strands = devices_[device].strands;
    for (Placement placement : strands.back().program->*list) {
      if (placement.data.buffer >= 0) placement.data.buffer = strands.back().buffers[placement.data.buffer];
      placement.pass = static_cast<int>(strands.size()) - 1;
      (program_.devices[device].*list).push_back(std::move(placement));
    }
  }

  void wake(int device) {
    DeviceState& state = devices_[device];
    while (state.oldest < std::ssize(state.strands) && state.strands[state.oldest].done()) ++state.oldest;
    for (int pass = state.oldest; pass < std::min<int64_t>(state.oldest + window_, std::ssize(state.strands)); ++pass) {
      const Strand& own = state.strands[pass];
      if (!own.queued && !own.waits_for_peers && !own.done()) enqueue(device, pass, earliest(device, pass));
    }
  }

  void enqueue(int device, int pass, double time) {
    strand(device, pass).queued = true;
    queue_.emplace(time, urgency(device, pass), pass, device);
  }

  /// When the head can be given to its lane. A kernel waits its turn, and a transfer joins those that are there.
  double earliest(int device, int pass) {
    const Strand& own = strand(device, pass);
    const Instruction& head = own.head();
    return std::max({own.latest_start, head.wait >= 0 ? own.ends[head.wait] : 0,
                     lane_of(head) == 0 ? devices_[device].lane_free[0] : devices_[device].latest_start});
  }

  /// Whether the pass may be under way, and the earlier ones are through with what its head shares with them.
  bool is_clear(int device, int pass) {
    const Strand& own = strand(device, pass);
    if (own.done() || pass >= devices_[device].oldest + window_) return false;
    bool clear = true;
    own.head().for_each_operand([&](Address address, bool written) {
      if (!outlives_pass(own.program->buffers[address.buffer])) return;
      for (int earlier = devices_[device].oldest; earlier < pass; ++earlier) {
        const Strand& other = strand(device, earlier);
        const auto found = other.last.find(own.buffers[address.buffer]);
        clear = clear && (found == other.last.end() || other.ends.size() >= found->second[written ? 0 : 1]);
      }
    });
    return clear;
  }

  /// The devices whose heads must be scheduled together with this one; none unless all have come to it.
  std::vector<int> meeting_of(int device, int pass) {
    std::vector<int> members = {device};
    for (size_t i = 0; i < members.size(); ++i) {
      if (!is_clear(members[i], pass)) return {};
      for (const Leg& leg : legs_of(strand(members[i], pass).head(), members[i])) {
        if (program_.devices[leg.peer].omitted) continue;
        const Strand& other = strand(leg.peer, pass);
        if (other.done() || !talks_to(other.head(), members[i])) return {};
        if (std::ranges::count(members, leg.peer) == 0) members.push_back(leg.peer);
      }
    }
    return members;
  }

  static bool talks_to(const Instruction& instruction, int peer) {
    if (const auto* collective = std::get_if<Collective>(&instruction.action))
      return std::ranges::binary_search(collective->group, peer);
    const auto* exchange = std::get_if<SendRecv>(&instruction.action);
    return exchange != nullptr && (std::ranges::count(exchange->sends, peer, &SendRecv::Message::peer) > 0 ||
                                   std::ranges::count(exchange->receives, peer, &SendRecv::Message::peer) > 0);
  }

  // A head that is not ready leaves the queue. It comes back when its device moves on, or goes with the last of its
  // peers.
  void try_head(int device, int pass, double time) {
    const std::vector<int> members = meeting_of(device, pass);
    if (members.empty()) {
      strand(device, pass).waits_for_peers = is_clear(device, pass);
      return;
    }
    double start = 0;
    for (const int member : members) start = std::max(start, earliest(member, pass));
    if (start > time) return enqueue(device, pass, start);
    double running = time;
    for (const int member : members)
      running = std::max(running, devices_[member].lane_free[lane_of(strand(member, pass).head())]);
    for (const int member : members) place(member, pass, time, running);
    for (const int member : members) wake(member);
  }

  void place(int device, int pass, double given, double running) {
    Strand& own = strand(device, pass);
    Instruction instruction = own.head();
    const double end = running + seconds_of(instruction, device, program_, machine_);
    own.ends.push_back(devices_[device].lane_free[lane_of(instruction)] = end);
    own.latest_start = devices_[device].latest_start = given;
    own.waits_for_peers = false;
    instruction.pass = pass;
    instruction.for_each_address(
        [&](Address& address, bool /*written*/) { address.buffer = own.buffers[address.buffer]; });
    program_.devices[device].instructions.push_back(std::move(instruction));
  }

  using Turn = std::tuple<double, int, int, int>;

  Machine machine_;
  int window_;
  StageNumbers stages_;
  /// A wider window keeps the stages busy by itself.
  bool is_one_for_each_stage_;
  Program program_;
  std::vector<DeviceState> devices_;
  /// Heads by their time, their urgency, their pass and their device.
  std::priority_queue<Turn, std::vector<Turn>, std::greater<>> queue_;
};

}  // namespace

int passes_in_flight(const Plan& plan) {
  const StageNumbers stages(plan);
  bool spans = false;
  for (int group = 0; group < std::ssize(plan.splits) && !spans; ++group)
    spans = !plan.cuts.empty() && plan.splits[group].front() != kReplicated && stages.of_group(group) < 0;
  return std::max(plan.in_flight, plan.stages() + (spans ? 1 : 0));
}

Program interleave(const std::vector<const Program*>& passes, const Plan& plan) {
  return Interleaving(passes, plan).run();
}

}  // namespace soybean
