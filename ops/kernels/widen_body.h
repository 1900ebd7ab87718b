#pragma once

#include "engine/core/stored_form.h"
#include "engine/device/cuda/launch.h"

namespace soybean {

/// A stored matrix -> the values of some of its rows and columns.
struct WidenBody {
  StoredForm form;
  /// The first element that is wanted, and the distance between the matrix's rows.
  int64_t first = 0;
  int64_t stride = 0;

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    const int64_t start = first + at.row * stride + at.column;
    return At::by_lane([&](int lane) { return form.value(at.operands.inputs[0], start + lane); });
  }
};

SOYBEAN_ELEMENTWISE(WidenBody);

}  // namespace soybean
