#pragma once

#include <cmath>

#include "engine/device/cuda/launch.h"
#include "ops/optimizer/optimizer.h"

namespace soybean {

/// w, g -> w
class PlainSgdRule {
 public:
  static constexpr std::array<const char*, 0> kStates = {};

  explicit PlainSgdRule(const Sgd& sgd) : decay_(static_cast<float>(sgd.weight_decay)) {}

  void prepare(const StepState& state) { lr_ = static_cast<float>(state.lr); }

  SOYBEAN_PORTABLE void apply(int64_t i, float gradient, const Operands& t) const {
    const float w = t.inputs[0][i];
    t.outputs[0][i] = w - lr_ * (gradient + decay_ * w);
  }

 private:
  float decay_;
  float lr_ = 0;
};

/// w, g, m -> w, m
class MomentumRule {
 public:
  static constexpr std::array<const char*, 1> kStates = {"momentum_buffer"};

  explicit MomentumRule(const Sgd& sgd)
      : decay_(static_cast<float>(sgd.weight_decay)),
        momentum_(static_cast<float>(sgd.momentum)),
        intake_(static_cast<float>(1 - sgd.dampening)),
        of_gradient_(sgd.nesterov ? 1 : 0),
        of_momentum_(sgd.nesterov ? momentum_ : 1) {}

  void prepare(const StepState& state) {
    lr_ = static_cast<float>(state.lr);
    if (state.step == 1) intake_ = 1;
  }

  SOYBEAN_PORTABLE void apply(int64_t i, float gradient, const Operands& t) const {
    const float w = t.inputs[0][i];
    const float g = gradient + decay_ * w;
    const float m = momentum_ * t.inputs[2][i] + intake_ * g;
    t.outputs[0][i] = w - lr_ * (of_gradient_ * g + of_momentum_ * m);
    t.outputs[1][i] = m;
  }

 private:
  float decay_;
  float momentum_;
  float intake_;
  float of_gradient_;
  float of_momentum_;
  float lr_ = 0;
};

/// w, g, m, v -> w, m, v
class AdamWRule {
 public:
  static constexpr std::array<const char*, 2> kStates = {"exp_avg", "exp_avg_sq"};

  explicit AdamWRule(const AdamW& adamw)
      : settings_(adamw),
        intake1_(static_cast<float>(1 - adamw.beta1)),
        intake2_(static_cast<float>(1 - adamw.beta2)),
        eps_(static_cast<float>(adamw.eps)) {}

  void prepare(const StepState& state) {
    const auto step = static_cast<double>(state.step);
    keep_ = static_cast<float>(1 - state.lr * settings_.weight_decay);
    rate_ = static_cast<float>(state.lr / (1 - std::pow(settings_.beta1, step)));
    correction_ = static_cast<float>(1 / std::sqrt(1 - std::pow(settings_.beta2, step)));
  }

  SOYBEAN_PORTABLE void apply(int64_t i, float gradient, const Operands& t) const {
    const float m = t.inputs[2][i] + intake1_ * (gradient - t.inputs[2][i]);
    const float v = t.inputs[3][i] + intake2_ * (gradient * gradient - t.inputs[3][i]);
    t.outputs[0][i] = keep_ * t.inputs[0][i] - rate_ * m / (sqrtf(v) * correction_ + eps_);
    t.outputs[1][i] = m;
    t.outputs[2][i] = v;
  }

 private:
  AdamW settings_;
  float intake1_;
  float intake2_;
  float eps_;
  float keep_ = 1;
  float rate_ = 0;
  float correction_ = 1;
};

/// w, g, states -> w, states. If `Scaled`, a last input is a scalar that g is multiplied by.
template <typename Rule, bool Scaled>
struct UpdateBody {
  static constexpr size_t kFactor = Rule::kStates.size() + 2;
  Rule rule;

  void prepare(const KernelArgs& args) { rule.prepare(args.state); }
  SOYBEAN_PORTABLE void operator()(int64_t i, const Operands& t) const {
    rule.apply(i, Scaled ? t.inputs[1][i] * t.inputs[kFactor][0] : t.inputs[1][i], t);
  }
};

SOYBEAN_LAUNCHABLE(UpdateBody<PlainSgdRule, false>);
SOYBEAN_LAUNCHABLE(UpdateBody<PlainSgdRule, true>);
SOYBEAN_LAUNCHABLE(UpdateBody<MomentumRule, false>);
SOYBEAN_LAUNCHABLE(UpdateBody<MomentumRule, true>);
SOYBEAN_LAUNCHABLE(UpdateBody<AdamWRule, false>);
SOYBEAN_LAUNCHABLE(UpdateBody<AdamWRule, true>);

}  // namespace soybean
