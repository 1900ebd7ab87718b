#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "train/checkpoint.h"
#include "train/run/metrics_log.h"
#include "train/save_weights.h"
#include "train/session.h"

namespace soybean {

/// Which steps a run takes, and where it writes, under the names of the programs' flags.
struct RunChoice {
  std::optional<int64_t> steps;
  uint64_t seed = 0;
  /// If no seed was given, a resumed run keeps its own.
  bool seed_given = false;
  bool no_shuffle = false;
  std::optional<std::string> out;
  bool overwrite = false;
  bool resume = false;
  int64_t checkpoint_every = 0;
};

/// The files of a training run. Every rank makes the same calls, and only the leader touches the disk. Throws RunError
/// where the system refuses a write.
class RunFolder {
 public:
  /// Locks --out if it exists, and opens its checkpoint under --resume. It writes nothing, so it can come before the
  /// slow checks. Throws InputError if another run has the folder, or its files would be lost without --overwrite.
  /// `model_file` is where the run's model came from.
  RunFolder(RunChoice choice, std::string model_file, bool leads);

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path weights_path() const;
  /// Only the leader has the checkpoint and the logged steps.
  const std::optional<Checkpoint>& checkpoint() const { return checkpoint_; }
  const LoggedSteps& logged() const { return logged_; }

  /// The model file of the run that is being resumed, until `begin`. Throws InputError if it cannot be read.
  std::optional<YamlNode> earlier_config() const;
  /// Throws InputError if the folder has a run to resume, and `run` is another.
  void require_same_run(const RunIdentity& run, const Network& network) const;

  /// Makes the folder, --out or a new one under runs/, clears what follows the checkpoint, and writes config.yaml and
  /// plan.json.
  void begin(const Model& model, const RunIdentity& run, const std::string& plan);
  template <typename... Record>
  void record(const Record&... record) {
    if (metrics_) metrics_->record(record...);
  }
  void save(const RunIdentity& run, Session& session);
  /// For a run that has diverged: sentences that name its last sound checkpoint, or nothing if it has none at all. The
  /// latest is of step `saved`, and `is_proven` if a later step has had a finite loss.
  std::string way_back(int64_t saved, bool is_proven) const;
  /// Writes the weights as the best so far. Only the last evaluation of a run may be within an epoch.
  void save_best(Session& session, const WeightsOptions& options, bool ends_epoch);
  /// Takes back a best that was saved within an epoch, for a run that goes on from there.
  void restore_epoch_best();
  /// Writes the weights, and their average if the recipe has one.
  void finish(Session& session, WeightsOptions options);

 private:
  void lock_and_check();
  void open_checkpoint();
  /// The lines by which the checkpoint's model is known today.
  std::vector<std::string> stored_model(const RunIdentity& run) const;
  /// Throws RunError if the path now leads elsewhere, as to another run of the same name.
  void require_own_folder() const;

  RunChoice choice_;
  std::string model_file_;
  bool leads_;
  std::filesystem::path path_;
  std::vector<std::shared_ptr<void>> locks_;
  std::pair<uint64_t, uint64_t> identity_;
  std::optional<Checkpoint> checkpoint_;
  LoggedSteps logged_;
  std::optional<MetricsLog> metrics_;
};

}  // namespace soybean
