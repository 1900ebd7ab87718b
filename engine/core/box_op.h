#pragma once

#include <cmath>
#include <cstdint>

#include "engine/core/box.h"
#include "engine/core/portable.h"
#include "engine/core/reduction.h"

namespace soybean {

/// Fills, copies or combines a box of elements between tiles in one device's memory:
///
///     target = fill                 with no `first`
///     target = first                with no `second`
///     target = first ⊕ second       where `first` may be `target`
///
/// The box is `rows[0] × rows[1] × rows[2]` rows, each `length` elements in a run.
struct BoxOp {
  // Plain arrays, since GPU code reads this struct.
  // NOLINTBEGIN(modernize-avoid-c-arrays)
  struct Steps {
    int64_t of[3] = {0, 0, 0};
  };
  int64_t rows[3] = {1, 1, 1};
  // NOLINTEND(modernize-avoid-c-arrays)
  int64_t length = 0;

  float* target = nullptr;
  const float* first = nullptr;
  const float* second = nullptr;
  Steps target_steps;
  Steps first_steps;
  Steps second_steps;
  Reduction reduction = Reduction::Sum;
  float fill = 0;

  /// An op on `count` elements in a run.
  static BoxOp run(float* target, int64_t count, const float* first = nullptr, const float* second = nullptr);
  /// An op on a box of `box`'s shape in tiles with the given strides, in as few rows as they allow. The pointers
  /// are left for the caller.
  static BoxOp strided(const Box& box, const Strides& target, const Strides& first, const Strides& second);

  SOYBEAN_PORTABLE int64_t row_count() const { return rows[0] * rows[1] * rows[2]; }
  SOYBEAN_PORTABLE int64_t row_start(int64_t row, const Steps& steps) const {
    if (rows[0] == 1 && rows[1] == 1) return row * steps.of[2];
    return row / (rows[1] * rows[2]) * steps.of[0] + row / rows[2] % rows[1] * steps.of[1] +
           row % rows[2] * steps.of[2];
  }
};

/// log(exp(a) + exp(b)), without overflow.
SOYBEAN_PORTABLE inline float log_add_exp(float a, float b) {
  const float high = a > b ? a : b;
  const float low = a > b ? b : a;
  return low == -INFINITY ? high : high + log1pf(expf(low - high));
}

/// The addend that changes nothing.
inline float identity_of(Reduction reduction) { return reduction == Reduction::Sum ? 0 : -INFINITY; }

}  // namespace soybean
