#pragma once

#include <array>

#include "ops/kernels/per_channel_body.h"

namespace soybean {

/// a, b -> y
struct AddBody {
  /// 0 with a ReLU after it, and otherwise minus infinity.
  float floor = 0;

  SOYBEAN_PORTABLE void operator()(int64_t i, const Operands& t) const {
    const float y = t.inputs[0][i] + t.inputs[1][i];
    t.outputs[0][i] = y < floor ? floor : y;
  }
};

/// a, b -> y
struct ProductBody {
  SOYBEAN_PORTABLE void operator()(int64_t i, const Operands& t) const {
    t.outputs[0][i] = t.inputs[0][i] * t.inputs[1][i];
  }
};

/// a, b -> y, where each row of b serves `rows` rows of a.
struct ProductTerm {
  int64_t rows = 1;
  int64_t channels = 1;

  SOYBEAN_PORTABLE float operator()(Element e, const Operands& t) const {
    return t.inputs[0][e.at] * t.inputs[1][e.row / rows * channels + e.channel];
  }
};

inline constexpr int kMostAffineChannels = 16;

/// x -> y
struct AffineTerm {
  std::array<float, kMostAffineChannels> scale{};
  std::array<float, kMostAffineChannels> shift{};
  int64_t first_channel = 0;
  /// 0 where the first numbers serve every channel, and otherwise 1.
  int64_t step = 0;

  SOYBEAN_PORTABLE float operator()(Element e, const Operands& t) const {
    const int64_t c = (first_channel + e.channel) * step;
    return scale[c] * t.inputs[0][e.at] + shift[c];
  }
};

SOYBEAN_LAUNCHABLE(AddBody);
SOYBEAN_LAUNCHABLE(ProductBody);
SOYBEAN_LAUNCHABLE(ChannelSumBody<ProductTerm>);
SOYBEAN_LAUNCHABLE(PerChannelBody<ProductTerm>);
SOYBEAN_LAUNCHABLE(PerChannelBody<AffineTerm>);

}  // namespace soybean
