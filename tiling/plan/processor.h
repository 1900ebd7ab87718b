#pragma once

#include <string>

#include "engine/core/precision.h"
#include "engine/graph/op.h"

namespace soybean {

/// One device's speed.
struct Processor {
  DeviceKind kind = DeviceKind::Gpu;
  /// FLOPs per second, in a large matrix product of float32.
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
  /// As `flops`; 0 where they are no other.
  double tf32_flops = 0;
  double bf16_flops = 0;
  /// Attention's rate over a product's.
  double attention_share = 1;
  /// Among which a GPU shares a product's output; 0 where they are not known.
  int multiprocessors = 0;
  std::string name = {};
  /// Whether it is a card of the catalogue, and so has no BF16 unless it has a rate for that.
  bool is_card = false;
  /// That of the run.
  Precision precision = Precision::Default;

  static constexpr double kCachedBytes = 8 << 20;

  bool operator==(const Processor&) const = default;

  /// FLOPs per second for that kind of kernel, in the run's precision.
  double rate(Work::Kind of = Work::Kind::Product) const;
  double seconds(Work work) const;
};

}  // namespace soybean
