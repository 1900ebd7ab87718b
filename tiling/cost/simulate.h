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
  /// The most collectives, and rounds of sends and receives, that any device makes.
  int64_t transfers = 0;
  /// The longest that any device spends in each group's kernels.
  std::vector<double> kernels = {};
};

/// Plays a program's lanes, waits and meetings of peers on a machine, without running anything. A transfer starts once
/// all its peers have reached it, and each instruction lasts as tiling/lower/durations.h says. On a machine without
/// overlap, the two lanes are one. Nothing waits for a device that is omitted.
Timeline simulate(const Program& program, const Machine& machine, int groups);

}  // namespace soybean
