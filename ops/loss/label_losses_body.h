#pragma once

#include "engine/core/box_op.h"
#include "engine/device/cuda/launch.h"
#include "ops/kernels/exponential.h"

namespace soybean {

// lse is float64. GPT-2's scores are near -100, where float32 would leave the probabilities up to 1e-5 short of
// summing to one. What all the words' vectors have in common would then leak into the gradients, by 1e-3 of them.

/// scores, label -> lse, the label's score. The rows hold some of the classes, and with `adds`, the outputs have the
/// results for earlier ones.
struct LabelScores {
  using Sum = ExponentialSum;
  int64_t first_class = 0;
  int64_t classes = 0;
  bool adds = false;

  template <typename At>
  SOYBEAN_PORTABLE Sum operator()(const At& at) const {
    return Sum::of(at.load(0));
  }

  template <typename At>
  SOYBEAN_PORTABLE void finish(const At& at, Sum sum) const {
    const Operands& t = at.operands;
    const int64_t column = t.input<int32_t>(1)[at.row] - first_class;
    const float score = column >= 0 && column < classes ? at.element(0, at.row * classes + column) : 0;
    const double own = sum.most + std::log(static_cast<double>(sum.scaled));
    double& lse = t.output<double>(0)[at.row];
    lse = adds ? log_add_exp(lse, own) : own;
    at.store_float(1, {adds ? t.outputs[1][at.row] + score : score});
  }
};

/// scores, label, lse, the gradient of the label's score -> that of the scores. The loss is lse less that score, so
/// lse's gradient is the opposite.
struct LabelScoresGradient {
  int64_t first_class = 0;
  int32_t label = 0;
  std::array<float, 3> row = {};

  SOYBEAN_PORTABLE void begin_row(uint32_t number, const Operands& t) {
    label = static_cast<int32_t>(t.input<int32_t>(1)[number] - first_class);
    const double lse = t.input<double>(2)[number];
    const auto rounded = static_cast<float>(lse);
    row = {rounded, -t.inputs[3][number] * exponential(static_cast<float>(rounded - lse)), t.inputs[3][number]};
  }

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    const typename At::Values x = at.load(0);
    return At::by_lane([&](int lane) {
      return exponential(x[lane] - row[0]) * row[1] + (static_cast<int32_t>(at.column) + lane == label ? row[2] : 0);
    });
  }
};

/// label, lse, score -> loss; or label, dy -> the score's gradient.
struct CountedLoss {
  static constexpr bool kOneByOne = true;
  static constexpr bool kFloat32 = true;
  bool is_gradient = false;

  template <typename At>
  SOYBEAN_PORTABLE void operator()(const At& at) const {
    const bool counts = at.operands.template input<int32_t>(0)[at.offset] >= 0;
    const float value = !counts ? 0
                        : is_gradient
                            ? -at.load(1)[0]
                            : static_cast<float>(at.operands.template input<double>(1)[at.offset] - at.load(2)[0]);
    at.store(0, {value});
  }
};

SOYBEAN_ROW_REDUCTION(LabelScores);
SOYBEAN_ELEMENTWISE(LabelScoresGradient);
SOYBEAN_ELEMENTWISE(CountedLoss);

}  // namespace soybean
