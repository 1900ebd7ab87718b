#pragma once

#include <optional>

#include "apps/run_folder.h"
#include "apps/runner.h"
#include "data/open_data.h"

namespace soybean {

/// Where a run stands, the same on every rank.
struct ResumePoint {
  /// 0 for a fresh start.
  int64_t step = 0;
  uint64_t seed = 0;
  bool shuffle = true;
  /// Whether that step's evaluation, and its weights, were written.
  bool evaluated = false;
  bool has_weights = false;
  bool has_checkpoint = false;
  std::vector<std::string> classes = {};
};

/// From the folder's checkpoint if there is one; a seed or an order that the flags do not give is that run's.
ResumePoint find_resume_point(const Options& options, const RunFolder& folder);

/// Puts the folder's checkpoint into the executor.
void restore(const RunFolder& folder, const RunIdentity& run, Executor& executor);

struct RunSummary {
  /// The step that this process began after, and the last one done.
  int64_t first_step = 0;
  int64_t steps = 0;
  std::optional<double> loss;
  std::optional<Evaluation> evaluation;
  /// Of this process alone.
  int64_t samples = 0;
  double seconds = 0;
};

/// Trains, evaluates, logs and writes checkpoints, and brings `summary` up to date. Throws Stopped after a signal.
void train_and_record(const Options& options, Runner& runner, const DataParts& data, const TrainSettings& settings,
                      const RunIdentity& run, bool evaluated, RunFolder& folder, RunSummary& summary);

}  // namespace soybean
