#include "engine/program/batch.h"

#include <algorithm>
#include <list>
#include <set>
#include <typeinfo>
#include <utility>

#include <fmt/format.h>

#include "engine/core/text.h"

namespace soybean {
namespace {

constexpr int64_t kMostBatchedTileElements = int64_t{1} << 16;
/// The gradients in a batch keep their memory until it runs.
constexpr int64_t kMostBatchElements = int64_t{1} << 22;

/// Instructions that are being held back, with the buffers that they use.
struct OpenBatch {
  std::vector<Instruction> members;
  std::set<int> read;
  std::set<int> written;
  int64_t elements = 0;

  void add(Instruction instruction) {
    instruction.for_each_operand(
        [&](Address address, bool writes) { (writes ? written : read).insert(address.buffer); });
    elements += instruction.kernels().front().tile.outputs.front().volume();
    members.push_back(std::move(instruction));
  }

  bool must_precede(const Instruction& later) const {
    bool depends = false;
    later.for_each_operand([&](Address address, bool writes) {
      depends = depends || written.contains(address.buffer) || (writes && read.contains(address.buffer));
    });
    return depends;
  }

  bool takes(const Instruction& instruction) const {
    const Compute& first = members.front().kernels().front();
    const Compute& other = instruction.kernels().front();
    const Op& first_op = *first.op;
    const Op& other_op = *other.op;
    return members.front().lane == instruction.lane && first.tile.type == other.tile.type &&
           typeid(first_op) == typeid(other_op);
  }

  Instruction close() {
    if (members.size() == 1) return std::move(members.front());
    ComputeBatch batch;
    for (Instruction& member : members) batch.parts.push_back(std::move(std::get<Compute>(member.action)));
    return {std::move(batch), members.front().lane, members.back().group,
            fmt::format("{} and {} more", members.front().label, members.size() - 1)};
  }
};

bool can_batch(const DeviceProgram& program, const Instruction& instruction) {
  // An input lies elsewhere in every other step.
  bool stays_put = true;
  instruction.for_each_operand([&](Address address, bool /*writes*/) {
    stays_put = stays_put && program.buffers[address.buffer].region != Region::Input;
  });
  const auto* compute = std::get_if<Compute>(&instruction.action);
  return stays_put && compute != nullptr && dynamic_cast<const BatchOp*>(compute->op.get()) != nullptr &&
         compute->tile.outputs.front().volume() <= kMostBatchedTileElements;
}

}  // namespace

void batch_small_kernels(DeviceProgram& program) {
  std::list<OpenBatch> open;
  const auto close_where = [&](auto is_due) {
    for (auto batch = open.begin(); batch != open.end();) {
      const auto current = batch++;
      if (!is_due(*current)) continue;
      program.instructions.push_back(current->close());
      open.erase(current);
    }
  };
  for (Instruction& instruction : std::exchange(program.instructions, {})) {
    close_where([&](const OpenBatch& batch) {
      return batch.elements >= kMostBatchElements || batch.must_precede(instruction);
    });
    if (!can_batch(program, instruction)) {
      program.instructions.push_back(std::move(instruction));
      continue;
    }
    const auto found = std::ranges::find_if(open, [&](const OpenBatch& batch) { return batch.takes(instruction); });
    (found != open.end() ? *found : open.emplace_back()).add(std::move(instruction));
  }
  close_where([](const OpenBatch&) { return true; });
}

}  // namespace soybean
