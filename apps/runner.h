#pragma once

#include <memory>

#include "models/network.h"
#include "tiling/plan/plan.h"
#include "train/loop.h"

namespace soybean {

struct RunnerOptions {
  /// Whether each instruction is timed.
  bool timed = false;
  /// The most that a worker's arena may take.
  std::optional<int64_t> memory_limit = {};
};

/// An executor with a program for each size of batch that a run will meet, all lowered from one plan.
struct Runner {
  /// `plan` is for `network`, the model's training graph at its full batch. `held_out` may be null.
  Runner(const Model& model, const Network& network, const Plan& plan, std::unique_ptr<Backend> backend,
         const Dataset& data, const Dataset* held_out = nullptr, RunnerOptions options = {});
  /// With no training programs. `network` is the graph that `plan` is for, and `mode` is not Training.
  Runner(const Model& model, const Network& network, const Plan& plan, std::unique_ptr<Backend> backend,
         const Dataset& data, Mode mode, RunnerOptions options);

  ProgramsByBatch training;
  ProgramsByBatch evaluation;
  std::unique_ptr<Executor> executor;

 private:
  void add_programs(const Model& model, const Network& network, const Plan& plan, const Dataset& data, Mode mode);
  void start(std::unique_ptr<Backend> backend, RunnerOptions options);

  std::vector<Program> programs_;
};

/// A run of `steps` steps of the model's own settings.
TrainSettings train_settings(const Model& model, const Dataset& data, int64_t steps, uint64_t seed);

/// The steps of all the model's epochs on finite data.
int64_t steps_of_epochs(const Model& model, const Dataset& data);

}  // namespace soybean
