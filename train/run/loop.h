#pragma once

#include <functional>
#include <map>
#include <optional>

#include "data/dataset.h"
#include "models/model.h"
#include "train/run/batch_feed.h"
#include "train/runner.h"

namespace soybean {

struct TrainSettings {
  int64_t batch = 1;
  int64_t steps = 1;
  /// The step that a cosine schedule ends at; at least `steps`.
  int64_t horizon = 1;
  double lr = 0;
  LrSchedule schedule;
  uint64_t seed = 0;
  bool shuffle = true;
  /// The steps that an earlier process did.
  int64_t done = 0;
  /// Steps between checkpoints, beside those after each epoch; 0 for none.
  int64_t checkpoint_every = 0;
  int loader_threads = 1;
  /// For benchmarks: the devices keep the first batches that they get, and train on those.
  bool resident = false;
  Loss loss = {};
};

struct StepRecord {
  /// The step and its epoch, both counted from 1.
  int64_t step = 0;
  int64_t epoch = 0;
  int64_t samples = 0;
  double loss = 0;
  double lr = 0;
  /// Wall time since the step before ended, not counting evaluation.
  double seconds = 0;
  double data_wait_seconds = 0;
  int64_t bytes_sent = 0;
  /// The gradients' norm before clipping; only where there is a limit.
  std::optional<double> grad_norm = {};
};

/// The kinds of step in one pass over `data`: that of a full batch, and of a shorter last one. Outside training, a
/// batch is one micro-batch.
std::vector<StepKind> steps_over(const Dataset& data, const ModelGraphs& graphs, Mode mode);

int64_t steps_per_epoch(const Dataset& data, int64_t batch);

/// The steps of all the model's epochs on finite data.
int64_t steps_of_epochs(const Model& model, const Dataset& data);
/// A run of `steps` steps of the model's own settings.
TrainSettings train_settings(const Model& model, const Dataset& data, int64_t steps, uint64_t seed);

struct TrainHooks {
  std::function<void(const StepRecord&)> after_step;
  /// Asked after each step. If it is true on any rank, all stop.
  std::function<bool()> should_stop;
  /// These two hooks are called with the last step's number, and with no step unfinished. `checkpoint` is called
  /// whenever one is due. `after_epoch` follows it at the end of each epoch and of the run, and returns false to stop.
  std::function<void(int64_t)> checkpoint;
  std::function<bool(int64_t)> after_epoch;
};

/// Trains a classifier. Returns false if it was asked to stop. Throws RunError, with the step, if the loss is not
/// finite, and InputError for a sample that cannot be read, after a checkpoint of the steps that were finished.
bool train(Runner& runner, const Dataset& data, const TrainSettings& settings, const TrainHooks& hooks);

struct ScoreSettings {
  int loader_threads = 1;
  std::function<bool()> should_stop = {};
  Loss loss = {};
};

/// Runs every sample of finite data once, in order, and gives `take` each batch's first sample and its results.
/// Returns false if it was asked to stop.
bool score(Runner& runner, Mode mode, const Dataset& data, const ScoreSettings& settings,
           FunctionRef<void(int64_t, const Runner::Finished&)> take);

}  // namespace soybean
