#pragma once

#include <array>

#include "ops/kernels/reduction_body.h"

namespace soybean {

inline constexpr int kMostAffineChannels = 16;

/// x -> y
struct AffineBody {
  static constexpr int kCoefficients = 2;

  std::array<float, kMostAffineChannels> scale{};
  std::array<float, kMostAffineChannels> shift{};
  int64_t first_channel = 0;
  /// 0 where the first numbers serve every channel, and otherwise 1.
  int64_t step = 0;

  template <typename At>
  SOYBEAN_PORTABLE std::array<float, 2> coefficients(const At& at) const {
    const int64_t c = (first_channel + at.column) * step;
    return {scale[c], shift[c]};
  }

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    return each([](float x, float gain, float bias) { return gain * x + bias; }, at.load(0), at.coefficients[0],
                at.coefficients[1]);
  }
};

SOYBEAN_ELEMENTWISE(AffineBody);

}  // namespace soybean
