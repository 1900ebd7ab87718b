#pragma once

#include <cmath>

#include "engine/device/cuda/launch.h"

namespace soybean {

enum class Penalty { Squared, Absolute, BinaryCrossEntropy };

/// x, target -> loss
struct PenaltyBody {
  static constexpr bool kFlat = true;
  static constexpr bool kFloat32 = true;
  Penalty penalty;

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    const auto value = [kind = penalty](float x, float target) {
      if (kind == Penalty::BinaryCrossEntropy) return fmaxf(x, 0) - target * x + log1pf(expf(-fabsf(x)));
      return kind == Penalty::Squared ? (x - target) * (x - target) : fabsf(x - target);
    };
    return each(value, at.load(0), at.load(1));
  }
};

/// x, target, dy -> dx
struct PenaltyGradientBody {
  static constexpr bool kFlat = true;
  static constexpr bool kFloat32 = true;
  Penalty penalty;

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    const auto gradient = [kind = penalty](float x, float target, float dy) {
      if (kind == Penalty::BinaryCrossEntropy) return dy * (1 / (1 + expf(-x)) - target);
      if (kind == Penalty::Squared) return dy * 2 * (x - target);
      return x > target ? dy : x < target ? -dy : 0;
    };
    return each(gradient, at.load(0), at.load(1), at.load(2));
  }
};

SOYBEAN_ELEMENTWISE(PenaltyBody);
SOYBEAN_ELEMENTWISE(PenaltyGradientBody);

}  // namespace soybean
