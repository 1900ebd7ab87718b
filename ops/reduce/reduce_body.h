#pragma once

#include <cmath>

#include "engine/core/box_op.h"
#include "engine/device/cuda/launch.h"

namespace soybean {

/// dy, a scalar -> dx
struct SpreadBody {
  static constexpr bool kFlat = true;

  float weight = 1;

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    return At::all(weight * at.element(0, 0));
  }
};

/// x -> the largest element of each row
struct LargestOrItsIndex {
  struct Sum {
    float most = -INFINITY;
    SOYBEAN_PORTABLE Sum operator+(Sum other) const { return {larger(most, other.most)}; }
  };

  /// With this, a second input has the largest, and the result is minus the index of the first element that equals it.
  bool finds_index = false;
  int64_t first_column = 0;

  template <typename At>
  SOYBEAN_PORTABLE Sum operator()(const At& at) const {
    const typename At::Values x = at.load(0);
    Sum sum;
    SOYBEAN_UNROLL
    for (int lane = 0; lane < At::kWidth; ++lane) {
      float value = x[lane];
      if (finds_index) {
        const bool is_largest = value == at.operands.inputs[1][at.row] || std::isnan(value);
        value = is_largest ? -static_cast<float>(first_column + at.column + lane) : -INFINITY;
      }
      sum = sum + Sum{value};
    }
    return sum;
  }

  template <typename At>
  SOYBEAN_PORTABLE void finish(const At& at, Sum sum) const {
    at.store_float(0, {sum.most});
  }
};

SOYBEAN_ELEMENTWISE(SpreadBody);
SOYBEAN_ROW_REDUCTION(LargestOrItsIndex);

}  // namespace soybean
