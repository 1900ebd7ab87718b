#pragma once

#include <cmath>

#include "engine/device/cuda/launch.h"
#include "ops/kernels/exponential.h"

namespace soybean {

/// A tile of logits x[n, k], the first input of every body here.
struct Logits {
  int64_t rows = 0;
  int64_t classes = 0;
  int64_t first_class = 0;
  /// One over the whole batch's size.
  float weight = 0;

  explicit Logits(const Tile& tile)
      : rows(tile.inputs[0].size(0)),
        classes(tile.inputs[0].size(1)),
        first_class(tile.inputs[0][1].begin),
        weight(1 / static_cast<float>(tile.input_shapes[0][0])) {}

  /// The label's column, which may lie outside the tile.
  SOYBEAN_PORTABLE int64_t column(int32_t label) const { return label - first_class; }
  SOYBEAN_PORTABLE bool holds(int64_t column) const { return column >= 0 && column < classes; }
};

/// x -> lse
struct LogSumExpBody {
  using Sum = ExponentialSum;

  template <typename At>
  SOYBEAN_PORTABLE Sum operator()(const At& at) const {
    return Sum::of(at.load(0));
  }

  template <typename At>
  SOYBEAN_PORTABLE void finish(const At& at, Sum sum) const {
    at.store_float(0, {sum.logarithm()});
  }
};

/// x, lse, label -> loss, as one row with a column for each sample.
struct LossBody : Logits {
  static constexpr bool kOneByOne = true;
  using Sum = double;

  template <typename At>
  SOYBEAN_PORTABLE double operator()(const At& at) const {
    const int64_t k = column(at.operands.template input<int32_t>(2)[at.column]);
    return holds(k) ? (at.load_float(1)[0] - at.element(0, at.column * classes + k)) * weight : 0;
  }

  template <typename At>
  SOYBEAN_PORTABLE void finish(const At& at, double sum) const {
    at.store_float(0, {static_cast<float>(sum)});
  }
};

/// x, lse, label, dy -> dx
struct CrossEntropyGradientBody : Logits {
  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    const Operands& t = at.operands;
    const typename At::Values x = at.load(0);
    const int64_t label = column(t.input<int32_t>(2)[at.row]) - at.column;
    return At::by_lane([&](int lane) {
      return (expf(x[lane] - t.inputs[1][at.row]) - (lane == label ? 1.0F : 0.0F)) * weight * t.inputs[3][0];
    });
  }
};

/// x, lse, target -> for each sample, its loss and the sum of its targets
struct SoftLossBody : Logits {
  struct Sum {
    float loss = 0;
    float targets = 0;

    SOYBEAN_PORTABLE Sum operator+(Sum other) const { return {loss + other.loss, targets + other.targets}; }
  };
  static constexpr bool kOneByOne = true;

  template <typename At>
  SOYBEAN_PORTABLE Sum operator()(const At& at) const {
    const float target = at.load_float(2)[0];
    return {target * (at.operands.inputs[1][at.row] - at.load(0)[0]), target};
  }

  template <typename At>
  SOYBEAN_PORTABLE void finish(const At& at, Sum sum) const {
    at.store_float(0, {sum.loss});
    at.store_float(1, {sum.targets});
  }
};

/// x, lse, target, the sum of each sample's targets, dy -> dx
struct SoftLossGradientBody {
  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    const auto gradient = [lse = at.operands.inputs[1][at.row], total = at.operands.inputs[3][at.row],
                           dy = at.operands.inputs[4][at.row]](float x, float target) {
      return (expf(x - lse) * total - target) * dy;
    };
    return each(gradient, at.load(0), at.load_float(2));
  }
};

SOYBEAN_ROW_REDUCTION(LogSumExpBody);
SOYBEAN_ROW_REDUCTION(LossBody);
SOYBEAN_ELEMENTWISE(CrossEntropyGradientBody);
SOYBEAN_ROW_REDUCTION(SoftLossBody);
SOYBEAN_ELEMENTWISE(SoftLossGradientBody);

}  // namespace soybean
