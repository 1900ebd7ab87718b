#pragma once

#include <cmath>
#include <cstdint>

#include "engine/core/box.h"
#include "engine/core/element_type.h"
#include "engine/core/portable.h"
#include "engine/core/reduction.h"

namespace soybean {

/// Fills, copies or combines a box of elements between tiles in one device's memory:
///
///     target = fill                 with no `first`
///     target = first                with no `second`
///     target = first ⊕ second       where `first` may be `target`
///
/// The box is `row_count()` rows, each `length` elements in a run. The tiles have one element type, or any
/// mix of float32 and bfloat16 for a copy or a sum, which is made in float32. A copy may also be to or from float16.
struct BoxOp {
  /// How many rows there are at each of `depth` levels, the innermost first, and how far apart they lie in each tile.
  int depth = 1;
  DimArray rows = {1};
  DimArray target_steps = {};
  DimArray first_steps = {};
  DimArray second_steps = {};
  int64_t length = 0;

  ElementPointer target;
  ConstElementPointer first;
  ConstElementPointer second;
  Reduction reduction = Reduction::Sum;
  float fill = 0;

  /// An op on `count` elements in a run.
  static BoxOp run(ElementPointer target, int64_t count, ConstElementPointer first = {},
                   ConstElementPointer second = {});
  /// An op on a box of `box`'s shape within three tiles, in as few rows as they allow. Their orders may differ. The
  /// pointers are left for the caller.
  static BoxOp strided(const Box& box, const Box& target, const Box& first, const Box& second);

  int64_t row_count() const;
  int64_t row_start(int64_t row, const DimArray& steps) const {
    int64_t start = 0;
    for (int level = 0; level < kMaxDims; ++level) {
      if (level + 1 == depth) return start + row * steps[level];
      start += row % rows[level] * steps[level];
      row /= rows[level];
    }
    return start;
  }
};

/// The larger of the two, or NaN if either is NaN.
SOYBEAN_PORTABLE inline float larger(float a, float b) { return a > b || std::isnan(a) ? a : b; }

/// log(exp(a) + exp(b)), without overflow.
template <typename T>
SOYBEAN_PORTABLE T log_add_exp(T a, T b) {
  const T high = a > b ? a : b;
  const T low = a > b ? b : a;
  return low == -INFINITY ? high : high + std::log1p(std::exp(low - high));
}

/// a ⊕ b. Integers can only be summed, and doubles do not support Reduction::Max.
template <typename T>
SOYBEAN_PORTABLE T combine_partials(T a, T b, Reduction reduction) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(static_cast<uint32_t>(a) + static_cast<uint32_t>(b));
  } else if constexpr (std::is_same_v<T, double>) {
    return reduction == Reduction::Sum ? a + b : log_add_exp(a, b);
  } else {
    const auto x = static_cast<float>(a);
    const auto y = static_cast<float>(b);
    if (reduction == Reduction::Max) return T(larger(x, y));
    return T(reduction == Reduction::Sum ? x + y : log_add_exp(x, y));
  }
}

/// The partial sum that changes nothing.
inline float identity_of(Reduction reduction) { return reduction == Reduction::Sum ? 0 : -INFINITY; }

}  // namespace soybean
