#pragma once

#include <array>

namespace soybean {

/// How the 8-bit levels of channels-last images become values: gain[c] * level + bias[c].
struct PixelScale {
  static constexpr int kMostChannels = 4;

  std::array<float, kMostChannels> gain{};
  std::array<float, kMostChannels> bias{};
};

}  // namespace soybean
