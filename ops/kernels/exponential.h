#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "engine/device/body.h"

namespace soybean {

/// exp(r) - 1, for r within 0.35 of zero.
SOYBEAN_PORTABLE inline float exponential_series(float r) {
  return r *
         (1 + r * (1.F / 2 + r * (1.F / 6 + r * (1.F / 24 + r * (1.F / 120 + r * (1.F / 720 + r * (1.F / 5040)))))));
}

/// exp(x) within two roundings, and 0 below -86. Unlike a call of the C library's, it lets a CPU's loop be vectorised.
SOYBEAN_PORTABLE inline float exponential(float x) {
#ifdef __CUDA_ARCH__
  return expf(x);
#else
  // x = n ln 2 + r. Adding kShifter leaves the nearest whole n in the last bits.
  constexpr float kShifter = 0x1.8p23F;
  const float held = x > 89 ? 89 : x;
  const float shifted = held * 1.44269504F + kShifter;
  const float n = shifted - kShifter;
  const float r = held - n * 0.693359375F + n * 2.12194440e-4F;
  const float series = 1 + exponential_series(r);
  uint32_t bits = 0;
  memcpy(&bits, &shifted, sizeof bits);
  bits = (bits + 126U) << 23U;
  float half_power = 0;
  memcpy(&half_power, &bits, sizeof bits);
  return x < -86 ? 0 : 2 * series * half_power;
#endif
}

/// exp(x) - 1, computed as `exponential` is, but keeping its digits near zero.
SOYBEAN_PORTABLE inline float exponential_less_one(float x) {
#ifdef __CUDA_ARCH__
  return expm1f(x);
#else
  return fabsf(x) < 0.35F ? exponential_series(x) : exponential(x) - 1;
#endif
}

/// A sum of exponentials that cannot overflow: its logarithm is most + log(scaled).
struct ExponentialSum {
  float most = -INFINITY;
  float scaled = 0;

  template <int W>
  SOYBEAN_PORTABLE static ExponentialSum of(const Pack<W>& x) {
    if constexpr (W == 1) {
      return {x[0], 1};
    } else {
      ExponentialSum sum;
      SOYBEAN_UNROLL
      for (int lane = 0; lane < W; ++lane) sum.most = fmaxf(sum.most, x[lane]);
      SOYBEAN_UNROLL
      for (int lane = 0; lane < W; ++lane) sum.scaled += exponential(x[lane] - (sum.most == -INFINITY ? 0 : sum.most));
      return sum;
    }
  }

  SOYBEAN_PORTABLE ExponentialSum operator+(ExponentialSum other) const {
    const bool leads = most > other.most;
    const float gap = most == other.most ? 0 : leads ? other.most - most : most - other.most;
    const float shrunk = exponential(gap) * (leads ? other.scaled : scaled);
    return {leads ? most : other.most, (leads ? scaled : other.scaled) + shrunk};
  }

  SOYBEAN_PORTABLE float logarithm() const { return most + logf(scaled); }
};

/// The sum of the exponentials of some values, on the CPU.
ExponentialSum exponential_sum(const float* values, int64_t count);

}  // namespace soybean
