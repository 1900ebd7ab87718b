#pragma once

#include <vector>

#include "engine/program/program.h"
#include "tiling/plan/machine.h"

namespace soybean {

/// What one device spends a step on, in seconds.
struct Usage {
  /// Its kernels: products and convolutions, attention, and the rest, which mostly pass over memory.
  double products = 0;
  double attention = 0;
  double others = 0;
  /// These may run beside the kernels, and then have any kernels of their own lane.
  double transfers = 0;

  double busy() const { return products + attention + others; }
  void add(const Usage& more, double times);
};

struct Timeline {
  /// When the last device finishes.
  double seconds = 0;
  /// How much each group adds to that: its kernels, and the waits for its transfers.
  std::vector<double> per_group;
  /// The most collectives, and rounds of sends and receives, that any device makes.
  int64_t transfers = 0;
  /// The longest that any device spends in each group's kernels.
  std::vector<double> kernels = {};
  /// By device; none where a plan is not simulated.
  std::vector<Usage> usage = {};
};

/// Plays a program's lanes, waits and meetings of peers on a machine, without running anything. A transfer starts once
/// all its peers have reached it, and each instruction lasts as tiling/lower/durations.h says. On a machine without
/// overlap, the two lanes are one. Nothing waits for a device that is omitted.
///
/// A pipeline's program may lack `skipped` passes that are like its first. It then has over twice `window` passes,
/// which are the most under way, and each one that it lacks takes as long as one does in its steady state.
Timeline simulate(const Program& program, const Machine& machine, int groups, int skipped = 0, int window = 0);

}  // namespace soybean
