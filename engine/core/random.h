#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "engine/core/portable.h"

namespace soybean {

/// A counter-based generator (SplitMix64): value `i` depends on the key and `i` alone, so any device can compute
/// any element of a random tensor, in any order, and get the same one.
class Random {
 public:
  SOYBEAN_PORTABLE explicit Random(uint64_t seed) : key_(mix(seed + kGamma)) {}

  /// An independent generator for one step, tensor or sample.
  SOYBEAN_PORTABLE Random fork(uint64_t label) const { return Random(key_ ^ mix(label + 2 * kGamma)); }
  Random fork(std::string_view label) const { return fork(hash(label)); }

  SOYBEAN_PORTABLE uint64_t bits(uint64_t i) const { return mix(key_ + (i + 1) * kGamma); }
  /// Draw `i` as a number in [0, 1).
  SOYBEAN_PORTABLE float uniform(uint64_t i) const {
    return static_cast<float>(static_cast<int32_t>(bits(i) >> 40U)) * 0x1p-24F;
  }
  /// Draw `i` as an integer in [0, count).
  int64_t below(uint64_t i, int64_t count) const { return static_cast<int64_t>(bits(i) % count); }

  /// Sets `values[i]` to draw `i` from N(0, deviation²).
  void fill_normal(std::span<float> values, float deviation = 1) const;
  /// 0 to count - 1, shuffled.
  std::vector<int64_t> permutation(int64_t count) const;

  /// FNV-1a, which unlike std::hash is the same in every build.
  static uint64_t hash(std::string_view text);

 private:
  static constexpr uint64_t kGamma = 0x9e3779b97f4a7c15;

  SOYBEAN_PORTABLE static uint64_t mix(uint64_t z) {
    z = (z ^ (z >> 30U)) * 0xbf58476d1ce4e5b9;
    z = (z ^ (z >> 27U)) * 0x94d049bb133111eb;
    return z ^ (z >> 31U);
  }

  uint64_t key_;
};

}  // namespace soybean
