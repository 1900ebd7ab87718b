#include "engine/program/repeat.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

namespace soybean {
namespace {

/// For each element that it reads. The gradient of a factor of rank 128 has so many.
constexpr double kMostFlopsOfReader = 256;

const RepeatableOp* repeatable(const Instruction& instruction) {
  const auto* kernel = std::get_if<Compute>(&instruction.action);
  return kernel != nullptr ? dynamic_cast<const RepeatableOp*>(kernel->op.get()) : nullptr;
}

class Repetition {
 public:
  Repetition(DeviceProgram& program, int backward)
      : program_(program), backward_(backward), uses_(program.buffers.size()) {
    for (int at = 0; at < std::ssize(program.instructions); ++at) {
      program.instructions[at].for_each_operand([&](Address address, bool written) {
        (written ? uses_[address.buffer].writes : uses_[address.buffer].reads).push_back(at);
      });
    }
    for (const auto* placements : {&program.results, &program.kept}) {
      for (const Placement& placement : *placements) {
        if (placement.data.buffer >= 0) uses_[placement.data.buffer].is_for_host = true;
      }
    }
  }

  void run() {
    for (int at = 0; at < backward_; ++at) consider(at);
    if (makers_.empty()) return;
    std::vector<Instruction> given = std::exchange(program_.instructions, {});
    for (int at = 0; at < std::ssize(given); ++at) emit(std::move(given[at]), at >= backward_);
  }

 private:
  struct Uses {
    std::vector<int> reads;
    std::vector<int> writes;
    bool is_for_host = false;
  };

  void consider(int at) {
    const RepeatableOp* op = repeatable(program_.instructions[at]);
    if (op == nullptr) return;
    const auto& own = std::get<Compute>(program_.instructions[at].action);
    const int value = own.outputs.front().buffer;
    const Uses& uses = uses_[value];
    if (program_.buffers[value].region != Region::Scratch || uses.is_for_host || uses.writes.size() > 1 ||
        uses.reads.empty() || uses.reads.back() < backward_)
      return;
    const auto is_light = [&](int reader) {
      const Instruction& instruction = program_.instructions[reader];
      const auto* kernel = std::get_if<Compute>(&instruction.action);
      return reader < backward_ ||
             (kernel != nullptr && instruction.lane == Lane::Compute &&
              kernel->flops <= kMostFlopsOfReader * static_cast<double>(program_.buffers[value].count));
    };
    const int last = uses.reads.back();
    const auto lasts = [&](Address source) {
      const Uses& its = uses_[source.buffer];
      return std::ranges::none_of(its.writes, [&](int write) { return write > at && write <= last; }) &&
             (program_.buffers[source.buffer].region != Region::Scratch ||
              (!its.reads.empty() && its.reads.back() >= last));
    };
    std::optional<Compute> again = op->repeated(own);
    if (!again || !std::ranges::all_of(uses.reads, is_light) || !std::ranges::all_of(again->inputs, lasts)) return;
    Instruction& maker = makers_[value] = program_.instructions[at];
    maker.action = std::move(*again);
    if (own.outputs.size() == 1 && std::ranges::count_if(uses.reads, [&](int read) { return read < backward_; }) == 1)
      movable_.insert(value);
  }

  /// An element-wise reader gets a value of its own, so that the two can be one kernel. It does so in the forward pass
  /// too, where that lets the first kernel go.
  void emit(Instruction instruction, bool is_backward) {
    const bool joins = repeatable(instruction) != nullptr;
    instruction.for_each_address([&](Address& address, bool written) {
      if (written || !makers_.contains(address.buffer) ||
          !(is_backward || (joins && movable_.contains(address.buffer))))
        return;
      if (!joins && !shared_.contains(address.buffer)) shared_[address.buffer] = repeat(address.buffer, true);
      address.buffer = joins ? repeat(address.buffer, is_backward) : shared_[address.buffer];
    });
    program_.instructions.push_back(std::move(instruction));
  }

  /// Returns the buffer that has the value.
  int repeat(int value, bool is_backward) {
    const auto twin = static_cast<int>(program_.buffers.size());
    program_.buffers.push_back(Buffer(program_.buffers[value]));
    Instruction maker = makers_.at(value);
    std::get<Compute>(maker.action).outputs.front().buffer = twin;
    if (is_backward) maker.label += " again";
    emit(std::move(maker), is_backward);
    return twin;
  }

  DeviceProgram& program_;
  int backward_;
  std::vector<Uses> uses_;
  /// By the buffer of each value that is not kept: what computes it again, and where its other readers find it.
  std::map<int, Instruction> makers_;
  std::map<int, int> shared_;
  /// Those of them that are their kernel's only output, and have one reader in the forward pass.
  std::set<int> movable_;
};

}  // namespace

void repeat_cheap_kernels(DeviceProgram& program, int backward) { Repetition(program, backward).run(); }

}  // namespace soybean
