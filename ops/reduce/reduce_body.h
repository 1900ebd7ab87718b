#pragma once

#include "engine/device/cuda/launch.h"

namespace soybean {

/// dy, a scalar -> dx
struct SpreadBody {
  static constexpr bool kFlat = true;

  float weight = 1;

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    return At::all(weight * at.element(0, 0));
  }
};

SOYBEAN_ELEMENTWISE(SpreadBody);

}  // namespace soybean
