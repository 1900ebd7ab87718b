#pragma once

#include <vector>

#include "engine/program/program.h"
#include "tiling/plan/machine.h"

namespace soybean {

struct Timeline {
  /// When the last device finishes.
  double seconds = 0;
  /// How much each group adds to that: its kernels, and the waits for its transfers.
  std::vector<double> per_group;
};

/// Plays a program's lanes, waits and meetings of peers on a machine, without running anything.
Timeline simulate(const Program& program, const Machine& machine, int groups);

}  // namespace soybean
