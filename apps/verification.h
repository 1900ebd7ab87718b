#pragma once

#include <memory>

#include "engine/runtime/backend.h"
#include "models/weights.h"
#include "tiling/plan/plan.h"

namespace soybean {

inline constexpr double kVerifyTolerance = 2e-4;

struct Verification {
  double loss = 0;
  double reference_loss = 0;
  /// The loss, and each parameter's gradient, new value and first optimizer state, the worst first.
  std::vector<Difference> differences;
  int64_t bytes_sent = 0;

  bool passed() const { return differences.front().error <= kVerifyTolerance; }
};

/// Runs one step on Gaussian inputs under `plan` on `backend`, and again on one CPU worker. Only the leading
/// rank does the latter, and gets a result.
///
/// Rounding now and then flips a ReLU or a pooling choice, and one flip changes gradients as much as a real fault.
/// So the reference adopts the tested run's choice wherever its own won by under 1e-4 of its input's RMS.
Verification verify_step(const Model& model, const Plan& plan, std::unique_ptr<Backend> backend,
                         StartingWeights weights, uint64_t seed);

}  // namespace soybean
