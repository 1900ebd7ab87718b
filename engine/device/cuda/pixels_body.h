#pragma once

#include "engine/core/pixel_scale.h"
#include "engine/device/cuda/launch.h"

namespace soybean {

/// levels -> values, for rows of whole pixels.
struct PixelsBody {
  static constexpr bool kFloat32 = true;
  static constexpr int kCoefficients = 2;

  PixelScale scale;
  uint32_t first_channel = 0;
  Divisor channels;

  template <typename At>
  SOYBEAN_PORTABLE std::array<float, 2> coefficients(const At& at) const {
    auto pixel = static_cast<uint32_t>(at.column);
    const uint32_t channel = first_channel + channels.divide(pixel);
    return {scale.gain[channel], scale.bias[channel]};
  }

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    return each([](float level, float gain, float bias) { return gain * level + bias; },
                load_pack<At::kWidth>(at.operands.template input<uint8_t>(0) + at.offset), at.coefficients[0],
                at.coefficients[1]);
  }
};

SOYBEAN_ELEMENTWISE(PixelsBody);

}  // namespace soybean
