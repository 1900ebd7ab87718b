#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "engine/core/host_tensor.h"

namespace soybean {

struct StepOutput {
  /// The mean over the batch, before the update; 0 for a graph that has none.
  double loss = 0;
  /// That of all gradients together, before clipping. Only a training step with a `clip_norm` has one.
  std::optional<double> grad_norm = {};
  /// Counted by the transport, over all workers and micro-batches.
  int64_t bytes_sent = 0;
  /// What the model gave to the builder's `result`.
  NamedTensors results = {};
};

/// In float32.
inline constexpr double kVerifyTolerance = 2e-4;

inline constexpr double kMostUnseen = 0.05;

struct Verification {
  double loss = 0;
  double reference_loss = 0;
  /// The loss, and each parameter's gradient, new value and first optimizer state, the worst first.
  std::vector<Difference> differences;
  int64_t bytes_sent = 0;

  /// The largest error that passes. Under TF32 and BF16 it depends on the depth of the model.
  double tolerance = kVerifyTolerance;

  /// Whether no difference was found.
  bool passed() const { return differences.front().error <= tolerance; }
  /// The tensor in which rounding could hide the most.
  const Difference& least_sure() const { return *std::ranges::max_element(differences, {}, &Difference::unseen); }
  /// "agrees", "differs", or "inconclusive" where none was found but rounding could hide one of over `kMostUnseen`.
  const char* verdict() const {
    return !passed() ? "differs" : least_sure().unseen > kMostUnseen ? "inconclusive" : "agrees";
  }
};

}  // namespace soybean
