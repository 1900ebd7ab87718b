#pragma once

#include <memory>

#include "engine/runtime/backend.h"
#include "engine/runtime/feed.h"
#include "models/weights.h"
#include "train/model_graphs.h"
#include "train/results.h"

namespace soybean {

/// Runs a first step on `samples` of `feed`, under `plan` on `backend`, and again on one CPU worker in float32. Only
/// the leading rank does the latter, and gets a result.
///
/// Rounding now and then flips a ReLU or a pooling choice, and one flip changes gradients as much as a real fault.
/// So the reference adopts the tested run's choice wherever its own won by little. If the runs then differ, it measures
/// how far rounding alone moves one device, and allows for that (docs/contributing/architecture.md). Graphs in
/// bfloat16, and a back end that `uses_tf32`, have the wider bounds of docs/precision.md.
Verification verify_step(const ModelGraphs& graphs, const Plan& plan, std::unique_ptr<Backend> backend,
                         const StartingWeights& weights, const Feed& feed, int64_t samples, const StepState& state,
                         bool uses_tf32 = false);

}  // namespace soybean
