#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "train/classifier/choose_data.h"
#include "train/classifier/choose_model.h"
#include "train/classifier/run_folder.h"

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

/// For whoever shows a run's progress.
struct RunHooks {
  std::function<void(const StepRecord&)> after_step = [](const StepRecord&) {};
  /// Called before the run logs a line of its own.
  std::function<void()> before_log = [] {};
  /// Asked after each step. If it is true on any rank, all stop with a checkpoint.
  std::function<bool()> should_stop = {};
};

/// A classifier's training on a data set, from a fresh or resumed folder to its weights. Every rank makes the same
/// calls, in the order in which they stand here.
class TrainingRun {
 public:
  /// Finds all that can be wrong with the model, the data and the folder, and writes nothing. Throws InputError.
  TrainingRun(const Devices& devices, const ModelChoice& model, const DataChoice& data, const RunChoice& run);
  /// Whether an earlier process left nothing to do.
  bool is_finished() const { return point_.step >= settings_.steps && point_.has_weights; }

  /// Makes the session. With `timed`, each instruction is timed.
  Session& plan(const PlanSettings& settings, bool timed);
  /// Takes the devices' memory, loads the weights or the checkpoint, and begins the folder.
  void start();
  /// Trains, evaluates, logs, and writes checkpoints and at last the weights. Returns false if it was asked to stop.
  bool train(const RunHooks& hooks);

  const Model& model() const { return model_; }
  const DataParts& data() const { return data_; }
  const TrainSettings& settings() const { return settings_; }
  const RunFolder& folder() const { return folder_; }
  const RunSummary& summary() const { return summary_; }

 private:
  void settle_classes(const ModelChoice& model, const DataChoice& data);
  bool evaluate_held_out(int64_t step, const RunHooks& hooks);

  Devices devices_;
  Model model_;
  /// Until the session takes them.
  ModelGraphs graphs_;
  RunFolder folder_;
  ResumePoint point_;
  DataParts data_;
  /// A resumed run needs none, and their file may be gone.
  std::optional<StartingWeights> weights_;
  TrainSettings settings_;
  RunIdentity identity_;
  RunSummary summary_;
  std::optional<Session> session_;
};

}  // namespace soybean
