#pragma once

#include <span>
#include <vector>

#include "engine/program/program.h"

namespace soybean {

/// The memory of a plan's devices.
struct Footprint {
  /// The largest arena. Kernels' workspace comes on top.
  int64_t bytes = 0;
  /// That device's largest buffers, the largest first.
  std::vector<Buffer> largest;
  /// For each device that the plan uses, its arena, and how much of that outlasts a pass; 0 for one that was omitted.
  std::vector<int64_t> per_device;
  std::vector<int64_t> lasting;
  /// On GPUs: the most workspace that our own kernels take, and the most that a device would keep in spare memory
  /// (engine/program/keep.h).
  int64_t gpu_workspace = 0;
  int64_t keepable = 0;
  /// Whether some devices or passes were only taken to be like others; and whether none was, nor a shorter last step
  /// left out.
  bool is_partial = false;
  bool is_complete = false;
};

/// For programs that share an arena, and have their memory planned.
Footprint measure_footprint(std::span<const Program> programs, int input_slots);

/// The most workspace that the CPU kernels of any device of these programs take together, on `threads` threads.
int64_t cpu_workspace_bytes(std::span<const Program> programs, int threads);

}  // namespace soybean
