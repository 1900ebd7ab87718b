#pragma once

#include <string>
#include <vector>

#include "train/results.h"

namespace soybean {

/// How many times the difference between two right runs is allowed for a third.
inline constexpr double kRoundingAllowance = 4;

/// A tested tensor beside its reference. Each number is a norm.
struct Comparison {
  std::string name;
  double distance = 0;
  /// Of the reference.
  double size = 0;
  /// How far rounding alone was seen to move the reference.
  double moved = 0;
  /// Set for a tensor whose true gradient is zero, as that of a bias before a batch norm is: how large the rounding of
  /// its terms may leave it. No fault can hide in such a tensor, since any multiple of zero is right.
  std::optional<double> floor = {};
  /// For any other, how far the rounding of terms that nearly cancel may move it unmeasured. A difference within that
  /// is taken for neither a fault nor agreement.
  double doubt = 0;
};

/// Whether a gradient of `size`, beside gradients of `all` together, is nothing but float32's rounding, which `moved`
/// it.
inline bool is_only_rounding(double size, double moved, double all) { return size <= 4 * moved && size <= 1e-4 * all; }

/// Each tensor has its own allowance: `tolerance` of its size, and a multiple of what moved it. The worst comes first.
std::vector<Difference> judge(const std::vector<Comparison>& comparisons, double tolerance);

}  // namespace soybean
