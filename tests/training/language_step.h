#pragma once

#include <string>

#include "ops/attention/attention.h"
#include "tests/training/small_run.h"

namespace soybean {

/// One block of a language model, whose int32 inputs are `ids`, `places`, `labels` and any `mask` and `segments`.
struct LanguageBlock {
  ops::AttentionSettings attention;
  int64_t length = 0;
  int64_t head_width = 4;
  /// Whether one product gives q, k and v.
  bool joins_qkv = false;
  bool is_padded = false;
  bool is_packed = false;
  int64_t words = 19;

  ModelGraphs graphs(int64_t batch, ElementType precision = ElementType::Float32) const;
};

/// The loss of one step of SGD, and what it changed, on poisoned memory.
SmallRun train_one_step(const ModelGraphs& graphs, const Plan& plan, std::unique_ptr<Backend> backend,
                        const NamedTensors& inputs, const RunnerOptions& options = {});

}  // namespace soybean
