#pragma once

#include "engine/device/cuda/launch.h"

namespace soybean {

/// x, [factors] -> y; or as the gradient, dy, [factors, y] -> dx, [dfactors]. The tiles are [rows, length, columns].
struct RecurrenceBody {
  static constexpr bool kOneByOne = true;
  static constexpr bool kFloat32 = true;

  int64_t length = 0;
  int64_t columns = 0;
  bool has_factors = false;
  bool is_gradient = false;

  /// The turns of one column come in order.
  SOYBEAN_PORTABLE void step(const Operands& t, int64_t row, int64_t turn, int64_t column) const {
    const int64_t place = is_gradient ? length - 1 - turn : turn;
    const int64_t at = (row * length + place) * columns + column;
    const int64_t earlier = is_gradient ? at + columns : at - columns;
    float value = t.inputs[0][at];
    if (turn > 0) value += t.outputs[0][earlier] * (has_factors ? t.inputs[1][is_gradient ? earlier : at] : 1);
    t.outputs[0][at] = value;
    if (is_gradient && has_factors) t.outputs[1][at] = place > 0 ? value * t.inputs[2][at - columns] : 0;
  }

  template <typename At>
  SOYBEAN_PORTABLE void operator()(const At& at) const {
    for (int64_t turn = 0; turn < length; ++turn) step(at.operands, at.row, turn, at.column);
  }
};

SOYBEAN_ELEMENTWISE(RecurrenceBody);

}  // namespace soybean
