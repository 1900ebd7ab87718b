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
  static void check(const std::filesystem::path& path, const std::optional<std::string>& out = {});

  explicit Trace(std::filesystem::path path) : path_(std::move(path)) {}

  /// Adds a pass's result from a timed executor to the file, which is then whole. Throws RunError if the file cannot be
  /// made.
  void operator()(int64_t step, const StepResult& result);

 private:
  std::filesystem::path path_;
  /// The steps that have come, and the run's number for the latest.
  int64_t steps_ = 0;
  std::optional<int64_t> latest_;
};

}  // namespace soybean
