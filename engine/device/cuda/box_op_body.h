#pragma once

#include "engine/core/box_op.h"
#include "engine/device/cuda/launch.h"

namespace soybean {

/// first, second -> target, for element i of a BoxOp on elements of type T.
template <typename T>
struct BoxOpBody {
  BoxOp op;

  SOYBEAN_PORTABLE void operator()(int64_t i, const Operands& t) const {
    const int64_t row = i / op.length;
    const int64_t column = i - row * op.length;
    T value = t.inputs[0] == nullptr ? T(op.fill) : t.input<T>(0)[op.row_start(row, op.first_steps) + column];
    if (t.inputs[1] != nullptr)
      value = combine_addends(value, t.input<T>(1)[op.row_start(row, op.second_steps) + column], op.reduction);
    t.output<T>(0)[op.row_start(row, op.target_steps) + column] = value;
  }
};

SOYBEAN_LAUNCHABLE(BoxOpBody<float>);
SOYBEAN_LAUNCHABLE(BoxOpBody<BFloat16>);
SOYBEAN_LAUNCHABLE(BoxOpBody<int32_t>);
SOYBEAN_LAUNCHABLE(BoxOpBody<uint8_t>);

}  // namespace soybean
