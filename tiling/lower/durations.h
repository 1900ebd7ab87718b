// How long one instruction is predicted to take.

#pragma once

#include <array>
#include <vector>

#include "engine/program/program.h"
#include "tiling/plan/machine.h"

namespace soybean {

/// The bytes that a transfer sends to a peer, and receives from it.
struct Leg {
  int peer = 0;
  std::array<double, 2> bytes{};
};

/// A leg for each of the device's peers; none for an instruction that is not a transfer.
std::vector<Leg> legs_of(const Instruction& instruction, int device);

/// How long an instruction takes from when it starts, which for a transfer is when all its peers have reached it. A
/// kernel takes `Processor::seconds` of its work. A transfer takes `Machine::transfer_seconds` of the latency of its
/// slowest link, and the longer of its sending and receiving times.
double seconds_of(const Instruction& instruction, int device, const Program& program, const Machine& machine);

}  // namespace soybean
