#pragma once

#include "engine/device/cuda/launch.h"

namespace soybean {

/// x -> y
struct PermuteBody {
  /// In the order that y is stored in: its sizes, and the strides of the same dimensions in x.
  Strides sizes{};
  Strides strides{};

  SOYBEAN_PORTABLE void operator()(int64_t i, const Operands& t) const {
    int64_t source = 0;
    int64_t rest = i;
    for (int position = kMaxRank - 1; position >= 0; rest /= sizes[position--])
      source += rest % sizes[position] * strides[position];
    t.outputs[0][i] = t.inputs[0][source];
  }
};

SOYBEAN_LAUNCHABLE(PermuteBody);

}  // namespace soybean
