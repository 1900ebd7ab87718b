#pragma once

#include "engine/program/program.h"

namespace soybean {

/// Gives every buffer its offset and every instruction its wait, starting from the waits of `order_by_buffers`.
///
/// Scratch buffers share memory where their lives do not overlap, and an op that allows it writes over an input
/// that nothing reads later. Sharing never makes a kernel wait for a transfer that it would not wait for anyway.
void plan_memory(DeviceProgram& program);

/// Sets only the waits, as if no two buffers shared memory: those that the data itself needs.
void order_by_buffers(DeviceProgram& program);

/// Sets only the offsets, given those waits. That is enough to know the arena's size, and not to run.
void place_buffers(DeviceProgram& program);

}  // namespace soybean
