#pragma once

#include <array>
#include <cmath>
#include <utility>

#include "ops/kernels/parameter_body.h"
#include "ops/optimizer/optimizer.h"

namespace soybean {

// A rule's `apply` changes one weight, and its states, by its gradient.

class PlainSgdRule {
 public:
  static constexpr std::array<const char*, 0> kStates = {};

  explicit PlainSgdRule(const Sgd& sgd) : decay_(static_cast<float>(sgd.weight_decay)) {}

  SOYBEAN_PORTABLE void adopt(const UpdateSettings& settings) { decay_ = settings.l2; }
  SOYBEAN_PORTABLE void prepare(const StepState& state) { lr_ = static_cast<float>(state.lr); }
  SOYBEAN_PORTABLE void apply(float gradient, float& w) const { w -= lr_ * (gradient + decay_ * w); }

 private:
  float decay_;
  float lr_ = 0;
};

class MomentumRule {
 public:
  static constexpr std::array<const char*, 1> kStates = {"momentum_buffer"};

  explicit MomentumRule(const Sgd& sgd)
      : decay_(static_cast<float>(sgd.weight_decay)),
        momentum_(static_cast<float>(sgd.momentum)),
        intake_(static_cast<float>(1 - sgd.dampening)),
        of_gradient_(sgd.nesterov ? 1 : 0),
        of_momentum_(sgd.nesterov ? momentum_ : 1) {}

  SOYBEAN_PORTABLE void adopt(const UpdateSettings& settings) {
    decay_ = settings.l2;
    momentum_ = settings.momentum;
    intake_ = settings.intake;
    of_gradient_ = settings.nesterov;
    of_momentum_ = settings.nesterov != 0 ? momentum_ : 1;
  }

  SOYBEAN_PORTABLE void prepare(const StepState& state) {
    lr_ = static_cast<float>(state.lr);
    if (state.step == 1) intake_ = 1;
  }

  SOYBEAN_PORTABLE void apply(float gradient, float& w, float& m) const {
    const float g = gradient + decay_ * w;
    m = momentum_ * m + intake_ * g;
    w -= lr_ * (of_gradient_ * g + of_momentum_ * m);
  }

 private:
  float decay_;
  float momentum_;
  float intake_;
  float of_gradient_;
  float of_momentum_;
  float lr_ = 0;
};

class AdamWRule {
 public:
  static constexpr std::array<const char*, 2> kStates = {"exp_avg", "exp_avg_sq"};

  /// `l2` is Adam's decay, which goes into the gradient.
  explicit AdamWRule(const AdamW& adamw, double l2 = 0)
      : l2_(static_cast<float>(l2)),
        decay_(static_cast<float>(adamw.weight_decay)),
        log_beta1_(static_cast<float>(std::log(adamw.beta1))),
        log_beta2_(static_cast<float>(std::log(adamw.beta2))),
        intake1_(static_cast<float>(1 - adamw.beta1)),
        intake2_(static_cast<float>(1 - adamw.beta2)),
        eps_(static_cast<float>(adamw.eps)) {}

  SOYBEAN_PORTABLE void adopt(const UpdateSettings& settings) {
    l2_ = settings.l2;
    decay_ = settings.weight_decay;
    intake1_ = settings.intake;
    intake2_ = settings.square_intake;
    log_beta1_ = log1pf(-intake1_);
    log_beta2_ = log1pf(-intake2_);
    eps_ = settings.eps;
  }

  // Each of a GPU's threads does this, so it is in float32. There, 1 - beta^step is accurate only by expm1.
  SOYBEAN_PORTABLE void prepare(const StepState& state) {
    const auto step = static_cast<float>(state.step);
    const auto lr = static_cast<float>(state.lr);
    keep_ = 1 - lr * decay_;
    rate_ = lr / -expm1f(step * log_beta1_);
    correction_ = 1 / sqrtf(-expm1f(step * log_beta2_));
  }

  SOYBEAN_PORTABLE void apply(float gradient, float& w, float& m, float& v) const {
    gradient += l2_ * w;
    m += intake1_ * (gradient - m);
    v += intake2_ * (gradient * gradient - v);
    w = keep_ * w - rate_ * m / (sqrtf(v) * correction_ + eps_);
  }

 private:
  float l2_;
  float decay_;
  float log_beta1_;
  float log_beta2_;
  float intake1_;
  float intake2_;
  float eps_;
  float keep_ = 1;
  float rate_ = 0;
  float correction_ = 1;
};

/// w, g, states -> w, states. If `Averaged`, the last state is the average of w. If `scaled`, a last input is a scalar
/// that g is multiplied by. Where g is bfloat16, a last output is the new w as that too.
template <typename Rule, bool Averaged>
struct UpdateBody {
  static constexpr int kStates = static_cast<int>(Rule::kStates.size());
  static constexpr int kAllStates = kStates + (Averaged ? 1 : 0);
  Rule rule;
  double lr_scale = 1;
  bool scaled = false;
  int settings = -1;
  float average_intake = 0;
  float factor = 1;

  SOYBEAN_PORTABLE void prepare(const PassState& pass) {
    StepState state{pass.step.seed, pass.step.step, pass.step.lr * lr_scale};
    if (settings >= 0 && pass.updates != nullptr) {
      const UpdateSettings& own = pass.updates[settings];
      rule.adopt(own);
      state = {state.seed, static_cast<int64_t>(own.step), own.lr};
    }
    rule.prepare(state);
    if (pass.step.step == 1) average_intake = 1;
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
    const typename At::Values g = at.load(1);
    [[maybe_unused]] std::array<typename At::Values, kStates> states = {at.load_float(2 + State)...};
    SOYBEAN_UNROLL
    for (int lane = 0; lane < At::kWidth; ++lane) rule.apply(factor * g[lane], w[lane], states[State][lane]...);
    at.store_float(0, w);
    (at.store_float(1 + State, states[State]), ...);
    if constexpr (Averaged) {
      const auto move = [intake = average_intake](float average, float now) {
        return average + intake * (now - average);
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
SOYBEAN_PARAMETER_BODY(UpdateBody<AdamWRule, false>);
SOYBEAN_PARAMETER_BODY(UpdateBody<AdamWRule, true>);

}  // namespace soybean
