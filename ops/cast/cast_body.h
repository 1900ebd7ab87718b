#pragma once

#include <cmath>

#include "engine/device/cuda/launch.h"

namespace soybean {

/// x -> y
struct CastBody {
  static constexpr bool kOneByOne = true;
  static constexpr bool kFloat32 = true;

  ElementType from = ElementType::Float32;
  ElementType to = ElementType::Float32;

  template <typename At>
  SOYBEAN_PORTABLE void operator()(const At& at) const {
    const Operands& t = at.operands;
    const int64_t i = at.offset;
    // An int32 that a float32 cannot hold is rounded by every other target as well.
    const float x = from == ElementType::BFloat16  ? static_cast<float>(t.input<BFloat16>(0)[i])
                    : from == ElementType::Int32   ? static_cast<float>(t.input<int32_t>(0)[i])
                    : from == ElementType::UInt8   ? static_cast<float>(t.input<uint8_t>(0)[i])
                    : from == ElementType::Float64 ? static_cast<float>(t.input<double>(0)[i])
                                                   : t.inputs[0][i];
    if (to == ElementType::BFloat16) {
      t.output<BFloat16>(0)[i] = BFloat16(x);
    } else if (to == ElementType::Int32) {
      t.output<int32_t>(0)[i] = x >= 0x1p31F ? INT32_MAX : static_cast<int32_t>(fmaxf(x, -0x1p31F));
    } else if (to == ElementType::UInt8) {
      t.output<uint8_t>(0)[i] = static_cast<uint8_t>(fminf(fmaxf(x, 0), 255));
    } else {
      t.outputs[0][i] = x;
    }
  }
};

SOYBEAN_ELEMENTWISE(CastBody);

}  // namespace soybean
