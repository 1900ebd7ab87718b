#pragma once

#include "engine/core/stopwatch.h"
#include "models/model.h"
#include "train/run/loop.h"

namespace soybean {

/// The unit in which a model's speed is shown.
struct RateUnit {
  std::string name;
  int64_t per_sample;

  explicit RateUnit(const Model& model)
      : name(model.is_language()     ? "tokens/s"
             : model.takes_samples() ? "images/s"
                                     : "samples/s"),
        per_sample(model.is_language() ? model.input[0] : 1) {}

  double of(double samples_per_second) const { return samples_per_second * static_cast<double>(per_sample); }
};

/// Shows a run's progress on standard error: a bar on a terminal, and a plain line every few seconds elsewhere.
class Progress {
 public:
  Progress(int64_t steps, RateUnit unit);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() { end_line(); }

  void update(const StepRecord& record);
  /// Leaves the bar as it stands, so that something else can be printed.
  void end_line();

 private:
  int64_t steps_;
  RateUnit unit_;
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
