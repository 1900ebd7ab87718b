#pragma once

#include <array>
#include <cmath>
#include <utility>

#include "ops/kernels/parameter_body.h"
#include "ops/optimizer/optimizer.h"

namespace soybean {

/// What L2 adds to a gradient. Without any, an infinite weight, as in a mask that is learned, must not give NaN.
SOYBEAN_PORTABLE inline float penalty(float l2, float w) { return l2 * (l2 == 0 ? 0 : w); }

// A rule is made from a step's settings. Its `apply` changes one weight, and that weight's states, by its gradient.

class PlainSgdRule {
 public:
  static constexpr std::array<const char*, 0> kStates = {};

  SOYBEAN_PORTABLE explicit PlainSgdRule(const UpdateSettings& settings) : lr_(settings.lr), l2_(settings.l2) {}

  SOYBEAN_PORTABLE void apply(float gradient, float& w) const { w -= lr_ * (gradient + penalty(l2_, w)); }

 private:
  float lr_;
  float l2_;
};

class MomentumRule {
 public:
  static constexpr std::array<const char*, 1> kStates = {"momentum_buffer"};

  SOYBEAN_PORTABLE explicit MomentumRule(const UpdateSettings& settings)
      : settings_(settings), buffer_weight_(settings.nesterov != 0 ? settings.momentum : 1) {
    if (settings.step == 1) settings_.gradient_weight = 1;
  }

  SOYBEAN_PORTABLE void apply(float gradient, float& w, float& m) const {
    const float g = gradient + penalty(settings_.l2, w);
    m = settings_.momentum * m + settings_.gradient_weight * g;
    w -= settings_.lr * (settings_.nesterov * g + buffer_weight_ * m);
  }

 private:
  UpdateSettings settings_;
  float buffer_weight_;
};

class AdamRule {
 public:
  static constexpr std::array<const char*, 2> kStates = {"exp_avg", "exp_avg_sq"};

  SOYBEAN_PORTABLE explicit AdamRule(const UpdateSettings& settings)
      : settings_(settings),
        keep_(1 - settings.lr * settings.weight_decay),
        rate_(settings.lr / bias_correction(settings.gradient_weight, settings.step)),
        root_correction_(1 / sqrtf(bias_correction(settings.square_weight, settings.step))) {}

  SOYBEAN_PORTABLE void apply(float gradient, float& w, float& m, float& v) const {
    gradient += penalty(settings_.l2, w);
    m += settings_.gradient_weight * (gradient - m);
    v += settings_.square_weight * (gradient * gradient - v);
    w = keep_ * w - rate_ * m / (sqrtf(v) * root_correction_ + settings_.eps);
  }

 private:
  /// 1 - beta^step. Each of a GPU's threads works it out, so it is in float32, where only expm1 keeps it accurate.
  SOYBEAN_PORTABLE static float bias_correction(float one_minus_beta, float step) {
    return -expm1f(step * log1pf(-one_minus_beta));
  }

  UpdateSettings settings_;
  float keep_;
  float rate_;
  float root_correction_;
};

/// w, g, states -> w, states. If `Averaged`, the last state is the average of w. If `scaled`, a last input is a scalar
/// that g is multiplied by. Where the tile is bfloat16, a last output is the new w as that too.
template <typename Rule, bool Averaged>
struct UpdateBody {
  static constexpr int kStates = static_cast<int>(Rule::kStates.size());
  static constexpr int kAllStates = kStates + (Averaged ? 1 : 0);
  /// The recipe's numbers. The rate and the step come with each pass.
  UpdateSettings fixed;
  double lr_scale = 1;
  bool scaled = false;
  /// The index of the fed settings that replace them, or -1.
  int fed = -1;
  /// The new weight's share of the average.
  float average_weight = 0;
  /// Whether g is float32 whatever the tile's type, as a gradient that has been collected is.
  bool is_collected = false;
  float factor = 1;
  Rule rule{fixed};

  SOYBEAN_PORTABLE void prepare(const PassState& pass) {
    fixed.lr = static_cast<float>(pass.step.lr * lr_scale);
    fixed.step = static_cast<float>(pass.step.step);
    const UpdateSettings& settings = fed >= 0 && pass.updates != nullptr ? pass.updates[fed] : fixed;
    rule = Rule(settings);
    factor = settings.gradient_scale;
    if (pass.step.step == 1) average_weight = 1;
  }

  SOYBEAN_PORTABLE void begin_row(uint32_t /*row*/, const Operands& operands) {
    if (scaled) factor = operands.inputs[kAllStates + 2][0];
  }

  template <typename At>
  SOYBEAN_PORTABLE void operator()(const At& at) const {
    update(at, std::make_integer_sequence<int, kStates>());
  }

  template <typename At, int... State>
  SOYBEAN_PORTABLE void update(const At& at, std::integer_sequence<int, State...> /*states*/) const {
    typename At::Values w = at.load_float(0);
    const typename At::Values g = is_collected ? at.load_float(1) : at.load(1);
    [[maybe_unused]] std::array<typename At::Values, kStates> states = {at.load_float(2 + State)...};
    SOYBEAN_UNROLL
    for (int lane = 0; lane < At::kWidth; ++lane) rule.apply(factor * g[lane], w[lane], states[State][lane]...);
    at.store_float(0, w);
    (at.store_float(1 + State, states[State]), ...);
    if constexpr (Averaged) {
      const auto move = [weight = average_weight](float average, float now) {
        return average + weight * (now - average);
      };
      at.store_float(kAllStates, each(move, at.load_float(kAllStates + 1), w));
    }
    if constexpr (std::is_same_v<typename At::Element, BFloat16>) at.store(kAllStates + 1, w);
  }
};

SOYBEAN_PARAMETER_BODY(UpdateBody<PlainSgdRule, false>);
SOYBEAN_PARAMETER_BODY(UpdateBody<PlainSgdRule, true>);
SOYBEAN_PARAMETER_BODY(UpdateBody<MomentumRule, false>);
SOYBEAN_PARAMETER_BODY(UpdateBody<MomentumRule, true>);
SOYBEAN_PARAMETER_BODY(UpdateBody<AdamRule, false>);
SOYBEAN_PARAMETER_BODY(UpdateBody<AdamRule, true>);

}  // namespace soybean
