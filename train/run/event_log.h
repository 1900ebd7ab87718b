#pragma once

#include <filesystem>
#include <fstream>
#include <string>
#include <utility>
#include <vector>

namespace soybean {

/// Writes scalars to an event file for TensorBoard, flushing each event. Throws RunError where the system refuses.
class EventLog {
 public:
  /// Starts a new file in `folder` for the steps after `done`, which tells readers to forget any that they have of
  /// those. With none done, it removes the files of an earlier run.
  EventLog(const std::filesystem::path& folder, int64_t done);

  void record(int64_t step, const std::vector<std::pair<std::string, double>>& scalars);

 private:
  void append(int64_t step, const std::string& content);

  std::filesystem::path path_;
  std::ofstream file_;
};

}  // namespace soybean
