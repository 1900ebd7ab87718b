#pragma once

#include <cstring>

#include "engine/device/cuda/launch.h"

namespace soybean {

/// Element-wise work that a kernel can do to each result as it writes it, in this order. It takes one more tensor.
struct Epilogue {
  /// Adds extra[channel].
  bool bias = false;
  bool relu = false;
  /// ReLU's gradient: keeps only the elements where extra, of the same shape, is positive.
  bool mask = false;

  bool empty() const { return !bias && !relu && !mask; }

  /// T is a float, or a vector of those from `channel` and element `at` on.
  template <typename T>
  SOYBEAN_PORTABLE void apply(T& value, const float* extra, int64_t channel, int64_t at) const {
    const T zero{};
    T other{};
    if constexpr (sizeof(T) == sizeof(float)) {
      if (bias || mask) other = extra[bias ? channel : at];
    } else {
      if (bias || mask) std::memcpy(&other, extra + (bias ? channel : at), sizeof other);
    }
    if (bias) value += other;
    // Written so that NaN stays NaN.
    if (relu) value = value < zero ? zero : value;
    if (mask) value = other > zero ? value : zero;
  }
};

/// x, and the epilogue's extra tensor -> y
struct EpilogueBody {
  Epilogue epilogue;
  int64_t channels = 1;

  SOYBEAN_PORTABLE void operator()(int64_t i, const Operands& t) const {
    float value = t.inputs[0][i];
    epilogue.apply(value, t.inputs[1], epilogue.bias ? i % channels : 0, i);
    t.outputs[0][i] = value;
  }
};

SOYBEAN_LAUNCHABLE(EpilogueBody);

}  // namespace soybean
