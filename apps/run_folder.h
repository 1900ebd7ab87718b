#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "apps/metrics_log.h"
#include "apps/options.h"
#include "models/network.h"
#include "train/checkpoint.h"

namespace soybean {

/// The files of a training run. Every rank makes the same calls, and only the leader touches the disk. Throws RunError
/// where the system refuses a write.
class RunFolder {
 public:
  /// Locks --out if it exists, and opens its checkpoint under --resume. It writes nothing, so it can come before the
  /// slow checks. Throws InputError if another run has the folder, or its files would be lost without --overwrite.
  explicit RunFolder(const Options& options);

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path weights_path() const;
  /// Only the leader has these.
  const std::optional<Checkpoint>& checkpoint() const { return checkpoint_; }
  const LoggedSteps& logged() const { return logged_; }

  /// Throws InputError if the folder has a run to resume, and `run` is another.
  void require_same_run(const RunIdentity& run) const;

  /// Makes the folder, --out or a new one under runs/, clears what follows the checkpoint, and writes config.yaml and
  /// plan.json.
  void begin(const Model& model, const RunIdentity& run, const std::string& plan);
  template <typename... Record>
  void record(const Record&... record) {
    if (metrics_) metrics_->record(record...);
  }
  void save(const RunIdentity& run, int64_t step, Executor& executor);
  /// Writes the weights.
  void finish(const Network& network, Executor& executor, const std::vector<std::string>& classes, int64_t steps);

 private:
  void lock_and_check();
  void open_checkpoint();

  const Options& options_;
  bool leads_;
  std::filesystem::path path_;
  std::vector<std::shared_ptr<void>> locks_;
  std::optional<Checkpoint> checkpoint_;
  LoggedSteps logged_;
  std::optional<MetricsLog> metrics_;
};

}  // namespace soybean
