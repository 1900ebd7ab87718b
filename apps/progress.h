#pragma once

#include "engine/core/stopwatch.h"
#include "train/classifier/loop.h"

namespace soybean {

/// Shows a run's progress on standard error: a bar on a terminal, and a plain line every few seconds elsewhere.
class Progress {
 public:
  explicit Progress(int64_t steps);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() { end_line(); }

  void update(const StepRecord& record);
  /// Leaves the bar as it stands, so that something else can be printed.
  void end_line();

 private:
  int64_t steps_;
  int64_t updates_ = 0;
  bool terminal_;
  bool line_open_ = false;
  Stopwatch since_shown_;
  /// Sums that forget old steps, so that the figures are steady yet current.
  double weight_ = 0;
  double loss_ = 0;
  double seconds_ = 0;
  double samples_ = 0;
};

}  // namespace soybean
