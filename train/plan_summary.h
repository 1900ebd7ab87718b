#pragma once

#include <string>
#include <vector>

namespace soybean {

struct PlanSummary {
  struct Entry {
    std::string layer;
    std::string op;
    /// As in "batch 4 × output channels 2".
    std::string split;
    int64_t bytes = 0;
  };

  std::vector<Entry> ops;
  int64_t bytes_per_step = 0;
  double predicted_seconds = 0;
};

}  // namespace soybean
