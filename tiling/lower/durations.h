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

/// From when it starts, and for a transfer, from when all its peers have.
double seconds_of(const Instruction& instruction, int device, const Cuts& cuts, const Machine& machine);

}  // namespace soybean
