#pragma once

#include <cmath>

#include "ops/kernels/exponential.h"
#include "ops/kernels/unary_body.h"

namespace soybean {

SOYBEAN_PORTABLE inline float logistic(float x) { return 1 / (1 + exponential(-x)); }

/// The chance that a standard normal number is below x, within 1e-7 (Abramowitz and Stegun, 26.2.17).
SOYBEAN_PORTABLE inline float normal_below(float x) {
  const float t = 1 / (1 + 0.2316419F * fabsf(x));
  const float series =
      t * (0.319381530F + t * (-0.356563782F + t * (1.781477937F + t * (-1.821255978F + t * 1.330274429F))));
  const float tail = 0.3989422804F * exponential(-0.5F * x * x) * series;
  return x < 0 ? tail : 1 - tail;
}

struct Sigmoid {
  SOYBEAN_PORTABLE float value(float x) const { return logistic(x); }
  SOYBEAN_PORTABLE float slope(float y) const { return y * (1 - y); }
};

struct Tanh {
  SOYBEAN_PORTABLE float value(float x) const {
    const float fall = exponential_less_one(-2 * fabsf(x));
    return copysignf(fall / (fall + 2), x);
  }
  SOYBEAN_PORTABLE float slope(float y) const { return 1 - y * y; }
};

struct LeakyRelu {
  /// From 0 to 1.
  float negative_slope = 0;

  SOYBEAN_PORTABLE float value(float x) const { return x < 0 ? negative_slope * x : x; }
  SOYBEAN_PORTABLE float slope(float y) const { return y > 0 ? 1 : negative_slope; }
  static float to_corner(float x) { return fabsf(x); }
};

struct Gelu {
  static constexpr bool kSlopeOfInput = true;
  SOYBEAN_PORTABLE float value(float x) const { return x * normal_below(x); }
  SOYBEAN_PORTABLE float slope(float x) const {
    return normal_below(x) + 0.3989422804F * x * exponential(-0.5F * x * x);
  }
};

/// x * logistic(a * x + b * x³), of which SiLU and GELU's approximation with tanh are two.
struct SelfGate {
  static constexpr bool kSlopeOfInput = true;
  float a = 1;
  float b = 0;
  SOYBEAN_PORTABLE float gate(float x) const { return logistic(x * (b == 0 ? a : a + b * x * x)); }
  SOYBEAN_PORTABLE float value(float x) const { return x * gate(x); }
  SOYBEAN_PORTABLE float slope(float x) const {
    const float open = gate(x);
    return open + open * (1 - open) * x * (a + 3 * b * x * x);
  }
};

struct Elu {
  float alpha = 1;
  SOYBEAN_PORTABLE float value(float x) const { return x > 0 ? x : alpha * exponential_less_one(x); }
  SOYBEAN_PORTABLE float slope(float y) const { return y > 0 ? 1 : y + alpha; }
  static float to_corner(float x) { return fabsf(x); }
};

/// The functions that are mostly found inside a pattern, and so share one kernel.
struct Elementary {
  enum class Kind : uint8_t { Exp, Log, Expm1, Log1p, Softplus, Sqrt, Erf, Abs, Sin, Cos };
  static constexpr bool kSlopeOfInput = true;
  Kind kind = Kind::Exp;

  SOYBEAN_PORTABLE float value(float x) const {
    if (kind == Kind::Exp) return expf(x);
    if (kind == Kind::Log) return logf(x);
    if (kind == Kind::Expm1) return expm1f(x);
    if (kind == Kind::Log1p) return log1pf(x);
    if (kind == Kind::Softplus) return fmaxf(x, 0) + log1pf(expf(-fabsf(x)));
    if (kind == Kind::Sqrt) return sqrtf(x);
    if (kind == Kind::Sin) return sinf(x);
    if (kind == Kind::Cos) return cosf(x);
    return kind == Kind::Erf ? erff(x) : fabsf(x);
  }
  SOYBEAN_PORTABLE float slope(float x) const {
    if (kind == Kind::Exp || kind == Kind::Expm1) return expf(x);
    if (kind == Kind::Log) return 1 / x;
    if (kind == Kind::Log1p) return 1 / (1 + x);
    if (kind == Kind::Softplus) return 1 / (1 + expf(-x));
    if (kind == Kind::Sqrt) return 0.5F / sqrtf(x);
    if (kind == Kind::Erf) return 1.1283791671F * expf(-x * x);
    if (kind == Kind::Sin) return cosf(x);
    if (kind == Kind::Cos) return -sinf(x);
    return x == 0 ? 0 : copysignf(1, x);
  }
};

SOYBEAN_UNARY(Gelu);
SOYBEAN_UNARY(SelfGate);
SOYBEAN_UNARY(Elu);
SOYBEAN_UNARY(Elementary);
SOYBEAN_UNARY(Sigmoid);
SOYBEAN_UNARY(Tanh);

SOYBEAN_UNARY(LeakyRelu);

}  // namespace soybean
