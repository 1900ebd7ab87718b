#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "engine/graph/op.h"
#include "tiling/plan/cuts.h"

namespace soybean {

/// One device's speed.
struct Processor {
  DeviceKind kind = DeviceKind::Gpu;
  /// FLOPs per second, in a large matrix product.
  double flops = 1;
  /// Bytes read or written per second.
  double memory_bandwidth = 1;
  /// Seconds that any kernel takes.
  double kernel_latency = 0;
  /// The device's memory in bytes; 0 where it is not known.
  int64_t memory = 0;
  /// As `memory_bandwidth`, for a kernel's first kCachedBytes, which the kernel before has mostly left in the cache; 0
  /// where it is not known.
  double cache_bandwidth = 0;

  static constexpr double kCachedBytes = 8 << 20;

  bool operator==(const Processor&) const = default;
  double seconds(Work work) const {
    const double cached = cache_bandwidth > 0 ? std::min(work.bytes, kCachedBytes) : 0;
    return kernel_latency + work.flops / flops + (work.bytes - cached) / memory_bandwidth +
           (cached > 0 ? cached / cache_bandwidth : 0);
  }
};

/// What crossing one cut costs.
struct Crossing {
  /// Bytes per second that each device can send while all do.
  double bandwidth = 1;
  double latency = 0;

  bool operator==(const Crossing&) const = default;
};

/// A topology as a plan with certain cuts sees it.
struct Machine {
  /// The devices' processor, or the fastest where they differ.
  Processor processor;
  /// One crossing per cut.
  std::vector<Crossing> crossings;
  /// Whether transfers run beside kernels without taking time from them.
  bool overlap = true;
  /// One processor per device, or none if they are equal.
  std::vector<Processor> each = {};

  bool operator==(const Machine&) const = default;
  const Processor& of(int device) const { return each.empty() ? processor : each[device]; }
  /// The machine that the devices `device_ids` make for a plan that cuts them by `cuts`. `offered` are this machine's
  /// own cuts.
  Machine among(const Cuts& offered, const std::vector<int>& device_ids, const Cuts& cuts) const;

  Alike alike() const {
    Alike same(crossings.size());
    for (size_t cut = 1; cut < same.size(); ++cut) same[cut] = crossings[cut] == crossings[cut - 1];
    return same;
  }
};

/// Every figure that a time depends on, in full.
std::string to_string(const Machine& machine);

}  // namespace soybean
