#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "engine/runtime/executor.h"

namespace soybean {

/// Writes the first steps of a run in the Trace Event format, which Perfetto opens: a process for each worker, with
/// a track for each lane.
class Trace {
 public:
  static constexpr int64_t kMostSteps = 20;

  /// Throws InputError unless a trace can go to `path`, which may be in the run's folder `out`, yet to be made.
  static void check(const std::filesystem::path& path, const std::optional<std::string>& out);

  Trace(std::filesystem::path path, int64_t steps) : path_(std::move(path)), last_step_(std::min(steps, kMostSteps)) {}

  /// Takes each pass's result from a timed executor, and writes the file after those of the last step that it holds.
  void operator()(int64_t step, const StepResult& result);

 private:
  std::filesystem::path path_;
  int64_t last_step_;
  /// The events so far, each with a comma and a newline before it.
  std::string events_;
};

}  // namespace soybean
