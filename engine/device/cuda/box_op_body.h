#pragma once

#include "engine/core/box_op.h"
#include "engine/graph/kernel.h"

namespace soybean {

/// first, second -> target, for element i of a BoxOp.
struct BoxOpBody {
  BoxOp op;

  SOYBEAN_PORTABLE void operator()(int64_t i, const Operands& t) const {
    const int64_t row = i / op.length;
    const int64_t column = i - row * op.length;
    float value = t.inputs[0] == nullptr ? op.fill : t.inputs[0][op.row_start(row, op.first_steps) + column];
    if (t.inputs[1] != nullptr) {
      const float other = t.inputs[1][op.row_start(row, op.second_steps) + column];
      value = op.reduction == Reduction::Sum ? value + other : log_add_exp(value, other);
    }
    t.outputs[0][op.row_start(row, op.target_steps) + column] = value;
  }
};

}  // namespace soybean
