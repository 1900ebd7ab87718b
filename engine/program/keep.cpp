#include "engine/program/keep.h"

#include <map>

#include "engine/core/error.h"
#include "engine/program/memory_plan.h"

namespace soybean {

void keep_in_spare_memory(DeviceProgram& program, int64_t spare_bytes) {
  DeviceProgram keeping = program;
  // The latest forward kernel of each pass and group.
  std::map<std::pair<int, int>, Compute*> forwards;
  for (Instruction& instruction : keeping.instructions) {
    auto* kernel = std::get_if<Compute>(&instruction.action);
    const auto* op = kernel != nullptr ? dynamic_cast<const KeepingOp*>(kernel->op.get()) : nullptr;
    if (op == nullptr) continue;
    Compute*& forward = forwards[{instruction.pass, instruction.group}];
    if (!op->is_gradient()) forward = kernel;
    if (!op->is_gradient() || forward == nullptr) continue;
    const Box kept = op->keepable(kernel->tile);
    SOYBEAN_ASSERT(kept == op->keepable(forward->tile));
    const Address address{static_cast<int>(keeping.buffers.size())};
    keeping.buffers.push_back({"kept by " + instruction.label, Region::Scratch, kept.volume(), kernel->tile.type});
    forward->outputs.push_back(address);
    forward->tile.outputs.push_back(kept);
    kernel->inputs.push_back(address);
    kernel->tile.inputs.push_back(kept);
    kernel->tile.input_shapes.push_back(kept.shape());
    forward = nullptr;
  }
  if (keeping.buffers.size() == program.buffers.size()) return;
  order_by_buffers(keeping);
  plan_memory(keeping);
  if (keeping.region_bytes(Region::Scratch) - program.region_bytes(Region::Scratch) <= spare_bytes)
    program = std::move(keeping);
}

}  // namespace soybean
