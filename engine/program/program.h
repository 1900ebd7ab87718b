#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "engine/core/alignment.h"
#include "engine/core/stream.h"
#include "engine/graph/op.h"
#include "engine/program/collective.h"

namespace soybean {

/// The parts of a worker's memory. The state store has the first, and the arena the others.
enum class Region {
  Persistent,    ///< Parameters and optimizer state.
  Input,         ///< What is fed; a GPU holds two, so that one step's arrives during the step before.
  Scratch,       ///< Reused by liveness within a pass.
  Accumulators,  ///< Sums of gradients, kept from one micro-batch's pass to the next; laid out alike in each.
};

struct Buffer {
  /// The tensor that it holds some of, for messages.
  std::string name;
  Region region = Region::Scratch;
  int64_t count = 0;
  ElementType type = ElementType::Float32;
  /// Bytes from the region's start; set by `plan_memory`.
  int64_t offset = 0;

  int64_t bytes() const { return round_up(count * element_bytes(type), kAlignment); }
};

/// An element of a buffer; `buffer` is -1 for none.
struct Address {
  int buffer = -1;
  int64_t element = 0;

  bool operator==(const Address&) const = default;
};

/// Runs an op on a tile.
struct Compute {
  std::shared_ptr<const Op> op;
  Tile tile;
  std::vector<Address> inputs;
  std::vector<Address> outputs;
  /// For each output, the input whose memory it may take over, or -1.
  std::vector<int> in_place;
  double flops = 0;
};

/// Runs ops of one class, each a BatchOp (batch.h), on small tiles that do not depend on each other.
struct ComputeBatch {
  std::vector<Compute> parts;
};

/// Fills, copies and combines boxes within one device, in order.
struct LocalCopy {
  struct Move {
    /// The op, without its pointers.
    BoxOp op;
    Address target;
    Address first;
    Address second;
  };
  std::vector<Move> steps;

  /// Whether every step copies one run, and none reads a buffer that one writes, so that all can run at once.
  bool only_copies_runs() const;
};

/// One device's part in a collective.
struct Collective {
  CollectiveKind kind = CollectiveKind::AllGather;
  std::vector<int> group;
  Address source;
  Address target;
  int64_t count = 0;
};

/// One device's part in a round of sends and receives.
struct SendRecv {
  struct Message {
    int peer = 0;
    Address data;
    int64_t count = 0;
  };
  std::vector<Message> sends;
  std::vector<Message> receives;
};

struct Instruction {
  std::variant<Compute, ComputeBatch, LocalCopy, Collective, SendRecv> action;
  Lane lane = Lane::Compute;
  /// The graph's group that it serves.
  int group = 0;
  /// The layer and what is done for it.
  std::string label;
  /// The instruction of the other lane that must finish first, or -1; set by `plan_memory`.
  int wait = -1;
  /// The type of the elements that a copy or a transfer moves.
  ElementType type = ElementType::Float32;
  /// Which of the program's passes it belongs to.
  int pass = 0;

  /// Calls `visit(address, written)` for each operand.
  template <typename Visit>
  void for_each_operand(Visit visit) const {
    visit_operands(*this, visit);
  }
  /// As `for_each_operand`, for a `visit` that may change the addresses.
  template <typename Visit>
  void for_each_address(Visit visit) {
    visit_operands(*this, visit);
  }
  /// The ops that it runs; none for a copy or a transfer.
  std::span<const Compute> kernels() const {
    if (const auto* batch = std::get_if<ComputeBatch>(&action)) return batch->parts;
    const auto* compute = std::get_if<Compute>(&action);
    return {compute, compute != nullptr ? size_t{1} : 0};
  }
  bool is_transfer() const {
    return std::holds_alternative<Collective>(action) || std::holds_alternative<SendRecv>(action);
  }
  /// The payload that it sends.
  int64_t bytes_sent() const;

 private:
  template <typename Self, typename Visit>
  static void visit_operands(Self& self, Visit visit);
};

/// Where a device holds its tile of a tensor that the host reads or writes.
struct Placement {
  /// The tensor's number in the program's graph.
  int tensor = 0;
  std::string name;
  Shape shape;
  Box box;
  Address data;
  /// If set, the device has only these elements of the tile, and `data` is the first of them.
  std::optional<Range> part = {};
  /// For an input that is not fed, the value of every element.
  std::optional<float> constant = {};
  int pass = 0;
  /// False for an input that every micro-batch reads whole.
  bool is_batched = true;
  /// For a parameter: whether the graph that the plan was made for leaves it as it is.
  bool is_frozen = false;

  int64_t count() const { return part ? part->size() : box.volume(); }
  /// An input's box in the whole batch, for a pass that starts at `first_sample`.
  Box box_from(int64_t first_sample) const {
    Box moved = box;
    if (is_batched) moved[0] = {box[0].begin + first_sample, box[0].end + first_sample};
    return moved;
  }
};

/// The name of the float32 shards of a parameter whose tiles are bfloat16.
inline std::string master_of(const std::string& parameter) { return parameter + " (master)"; }

/// What one device does in a step. Each lane runs its instructions in order.
struct DeviceProgram {
  std::vector<Buffer> buffers;
  std::vector<Instruction> instructions;

  std::vector<Placement> persistent;
  std::vector<Placement> inputs;
  /// Partial sums of the graph's results.
  std::vector<Placement> results;
  /// Partial sums of values that stay readable after the step.
  std::vector<Placement> kept;
  /// Set on a device that a forecast leaves out, because it is like another. It has no buffers or instructions.
  bool omitted = false;

  int64_t region_bytes(Region region) const;
  int64_t bytes_sent() const;
  /// The number of its collectives, and of its rounds of sends and receives.
  int64_t transfers() const;
};

/// One step on every device: a plan applied to a graph.
struct Program {
  /// The factors of the device count, the slowest link first.
  std::vector<int> cuts;
  std::vector<DeviceProgram> devices;
  /// The cuts, with those that transfers cross in one round multiplied together.
  std::vector<int> tiers = cuts;
  /// Where each of its passes starts among the samples that it is given. A pipeline has all of a step's passes.
  std::vector<int64_t> first_samples = {0};
  /// For a pipeline's.
  int devices_per_stage = 0;

  int64_t bytes_per_step() const;
};

/// The sizes of the regions that serve one device in several programs.
struct ArenaSize {
  int64_t persistent = 0;
  int64_t input = 0;
  int64_t scratch = 0;
  int64_t accumulators = 0;

  ArenaSize() = default;
  ArenaSize(std::span<const Program> programs, int device);
  /// Grows to serve that program, or that arena's programs, too.
  void cover(const DeviceProgram& program);
  void cover(const ArenaSize& other);
  int64_t transient(int input_slots) const { return input_slots * input + scratch + accumulators; }
  int64_t total(int input_slots) const { return persistent + transient(input_slots); }
  bool operator==(const ArenaSize&) const = default;
};

/// A device's instructions, one on a line.
std::string to_string(const DeviceProgram& program);

template <typename Self, typename Visit>
void Instruction::visit_operands(Self& self, Visit visit) {
  const auto each = [&](auto& address, bool written) {
    if (address.buffer >= 0) visit(address, written);
  };
  const auto of_kernel = [&](auto& compute) {
    for (auto& address : compute.inputs) each(address, false);
    for (auto& address : compute.outputs) each(address, true);
  };
  if (auto* compute = std::get_if<Compute>(&self.action)) {
    of_kernel(*compute);
  } else if (auto* batch = std::get_if<ComputeBatch>(&self.action)) {
    for (auto& part : batch->parts) of_kernel(part);
  } else if (auto* copy = std::get_if<LocalCopy>(&self.action)) {
    for (auto& step : copy->steps) {
      each(step.first, false);
      each(step.second, false);
      each(step.target, true);
    }
  } else if (auto* collective = std::get_if<Collective>(&self.action)) {
    each(collective->source, false);
    each(collective->target, true);
  } else {
    for (auto& message : std::get<SendRecv>(self.action).sends) each(message.data, false);
    for (auto& message : std::get<SendRecv>(self.action).receives) each(message.data, true);
  }
}

}  // namespace soybean
