#pragma once

#include "engine/core/box_op.h"
#include "engine/device/cuda/launch.h"
#include "ops/kernels/exponential.h"
#include "ops/kernels/reduction_body.h"

namespace soybean {

/// x -> the largest of each row
struct RowLargest {
  struct Sum {
    float most = -INFINITY;
    SOYBEAN_PORTABLE Sum operator+(Sum other) const { return {larger(most, other.most)}; }
  };

  template <typename At>
  SOYBEAN_PORTABLE Sum operator()(const At& at) const {
    const typename At::Values x = at.load(0);
    Sum sum{x[0]};
    SOYBEAN_UNROLL
    for (int lane = 1; lane < At::kWidth; ++lane) sum = sum + Sum{x[lane]};
    return sum;
  }

  template <typename At>
  SOYBEAN_PORTABLE void finish(const At& at, Sum sum) const {
    at.store_float(0, {sum.most});
  }
};

/// x, largest -> the sum of exp(x - largest) in each row
struct RowExponentials : RowTotal {
  template <typename At>
  SOYBEAN_PORTABLE double operator()(const At& at) const {
    return lane_sum(
        each([most = at.operands.inputs[1][at.row]](float x) { return exponential(x - most); }, at.load(0)));
  }
};

/// x, largest, total -> y. A row that is all -infinity, as a mask leaves it, gets probabilities of 0.
struct SoftmaxBody {
  bool logarithm = false;
  float most = 0;
  /// The logarithm of the total, or one over it.
  float scale = 0;

  SOYBEAN_PORTABLE void begin_row(uint32_t row, const Operands& operands) {
    most = operands.inputs[1][row];
    scale = logarithm ? logf(operands.inputs[2][row]) : 1 / operands.inputs[2][row];
    if (most == -INFINITY && !logarithm) most = scale = 0;
  }

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    return each([&](float x) { return logarithm ? x - most - scale : exponential(x - most) * scale; }, at.load(0));
  }
};

/// dy, y -> the sum of dy * y in each row, or for a logarithm of dy
struct SoftmaxGradientSum : RowTotal {
  bool logarithm = false;

  template <typename At>
  SOYBEAN_PORTABLE double operator()(const At& at) const {
    return lane_sum(each([&](float dy, float y) { return logarithm ? dy : dy * y; }, at.load(0), at.load(1)));
  }
};

/// dy, y, that sum -> dx
struct SoftmaxGradientBody {
  bool logarithm = false;

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    const float sum = at.operands.inputs[2][at.row];
    return each([&](float dy, float y) { return logarithm ? dy - exponential(y) * sum : y * (dy - sum); }, at.load(0),
                at.load(1));
  }
};

SOYBEAN_ROW_REDUCTION(RowLargest);
SOYBEAN_ROW_REDUCTION(RowExponentials);
SOYBEAN_ELEMENTWISE(SoftmaxBody);
SOYBEAN_ROW_REDUCTION(SoftmaxGradientSum);
SOYBEAN_ELEMENTWISE(SoftmaxGradientBody);

}  // namespace soybean
