#pragma once

#include <array>
#include <cstdint>

namespace soybean {

/// How the learning rate changes during a run.
struct LrSchedule {
  enum class Kind { Constant, Step, Cosine, Linear };
  /// As a model file has them.
  static constexpr std::array<const char*, 4> kNames = {"constant", "step", "cosine", "linear"};

  Kind kind = Kind::Constant;
  /// Step t of the first `warmup_steps` has t / warmup_steps of the rate.
  int64_t warmup_steps = 0;
  /// Step: the rate is multiplied by `gamma` after every `every_epochs` epochs.
  int64_t every_epochs = 1;
  double gamma = 0.1;

  /// The share of the optimizer's rate at a step and epoch, both from 1. Cosine and Linear fall from 1, just after the
  /// warm-up, towards 0 just after step `horizon`.
  double factor(int64_t step, int64_t epoch, int64_t horizon) const;
};

}  // namespace soybean
