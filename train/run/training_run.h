#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "train/run/best_score.h"
#include "train/run/choose_data.h"
#include "train/run/choose_model.h"
#include "train/run/resume_point.h"
#include "train/run/run_folder.h"

namespace soybean {

struct RunSummary {
  /// The step that this process began after, and the last one done.
  int64_t first_step = 0;
  int64_t steps = 0;
  std::optional<double> loss;
  std::optional<Evaluation> evaluation;
  /// With `keep_best`, the step of the weights that are kept; 0 for none.
  int64_t best_step = 0;
  bool stopped_early = false;
  /// The samples and the time of this process alone.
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
  bool is_finished() const {
    return (point_.step >= settings_.steps || best_.is_out_of_patience()) && point_.has_weights;
  }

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
  /// The run's warnings, once it has started.
  const std::vector<std::string>& warnings() const { return warnings_; }

 private:
  void settle_classes(const ModelChoice& model, const DataChoice& data);
  void settle_best();
  /// What the user should know before it starts.
  std::vector<std::string> find_warnings() const;
  bool ends_epoch(int64_t step) const { return step % steps_per_epoch(*data_.train, settings_.batch) == 0; }
  WeightsOptions weights_options() const { return {data_.classes, description_}; }
  bool evaluate_held_out(int64_t step, const RunHooks& hooks);

  Devices devices_;
  Model model_;
  /// The graphs are held here until the session takes them.
  ModelGraphs graphs_;
  RunFolder folder_;
  ResumePoint point_;
  DataParts data_;
  /// A resumed run needs no starting weights, and their file may be gone.
  std::optional<StartingWeights> weights_;
  TrainSettings settings_;
  /// What its weights say of their use, and the settings that are not the model's.
  Metadata description_;
  Metadata flags_;
  RunIdentity identity_;
  BestScore best_;
  std::vector<std::string> warnings_;
  RunSummary summary_;
  std::optional<Session> session_;
};

}  // namespace soybean
