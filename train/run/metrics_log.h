#pragma once

#include <filesystem>
#include <fstream>
#include <optional>

#include "train/run/evaluation.h"
#include "train/run/event_log.h"
#include "train/run/loop.h"

namespace soybean {

/// What a run's metrics say of its steps up to one of them.
struct LoggedSteps {
  /// The length of the lines for those steps. Any after them are from steps that no checkpoint holds.
  int64_t bytes = 0;
  /// The last step that those lines have.
  int64_t step = 0;
  /// The loss and the evaluation of the step that was asked for.
  std::optional<double> loss;
  std::optional<Evaluation> evaluation;
};

/// An evaluation's scores, under the keys that metrics.jsonl has for them.
std::vector<std::pair<std::string, double>> named_scores(const Evaluation& evaluation);

/// Reads the metrics of the steps up to `step`. A missing file has no lines.
LoggedSteps read_metrics(const std::filesystem::path& path, int64_t step);

/// Appends to metrics.jsonl, flushing each line, and to an event file beside it. Throws RunError where the system
/// refuses.
class MetricsLog {
 public:
  /// Keeps what is `logged` of the file. Throws InputError if it cannot be opened.
  MetricsLog(std::filesystem::path path, const LoggedSteps& logged);

  void record(const StepRecord& step);
  void record(int64_t step, const Evaluation& evaluation);

 private:
  void append(const std::string& line);

  std::filesystem::path path_;
  std::ofstream file_;
  EventLog events_;
};

}  // namespace soybean
