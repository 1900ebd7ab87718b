#pragma once

#include <vector>

#include "tiling/plan/stages.h"
#include "tiling/search/planner.h"

namespace soybean {

/// Which runs of groups would fit in each stage of a pipeline, judged from the forecast of one placement.
///
/// GroupMemory gives each group's bytes, but knows nothing of fusion, of a tied weight's copies, or of how many passes
/// a stage really holds. So its sums are corrected for each stage, to give the forecast's arena for the groups that the
/// stage has now: by an amount for the state, and by a factor for the passes.
class StageRoom {
 public:
  /// `kept_back` bytes of each limit stay free.
  StageRoom(const Workload& step, const PlanRequest& request, const Staging& staging, const Forecast& forecast,
            int64_t kept_back);

  bool operator()(int stage, Range groups) const;

 private:
  /// What a device has for its groups, and the bytes that it takes for each that one of their passes holds.
  struct Device {
    double room = 0;
    double passes = 0;
  };

  /// The sums over the groups before each, leaving out those whose places are fixed.
  std::vector<double> lasting_ = {0};
  std::vector<double> of_pass_ = {0};
  /// By stage.
  std::vector<std::vector<Device>> devices_;
};

}  // namespace soybean
