#pragma once

#include "engine/runtime/executor.h"
#include "models/weights.h"

namespace soybean {

/// Sets every parameter of the executor. With several ranks, it throws InputError if their files differ.
void load_weights(const StartingWeights& weights, Executor& executor);

struct WeightsOptions {
  std::vector<std::string> classes = {};
  Metadata metadata = {};
  ElementType type = ElementType::Float32;
  /// Whether a parameter that has an average is written as that.
  bool averaged = false;
};

/// Writes the parameters in PyTorch's names and layouts, a tied one under each of its names, with `microbatches` in
/// each counter. Throws RunError, and writes nothing, if any is not finite.
void save_weights(const std::filesystem::path& path, const Network& network, Executor& executor, int64_t microbatches,
                  const WeightsOptions& options);

}  // namespace soybean
