#pragma once

#include <string>
#include <vector>

#include "apps/json_output.h"
#include "engine/runtime/executor.h"
#include "tiling/plan/topology.h"
#include "train/model_graphs.h"

namespace soybean {

/// Where timed steps spent their time, by layer, as means over steps and workers.
class LayerProfile {
 public:
  /// `rates` are a worker's, as measured.
  LayerProfile(const ModelGraphs& graphs, const Processor& rates);

  /// Takes each pass of some whole steps.
  void add(const StepResult& step);

  /// The time from the start of each pass until its loss is known.
  double forward_seconds() const { return forward_seconds_ / samples_; }
  /// The sum of the layers' `limit_seconds`.
  double limit_seconds() const;
  Json json() const;
  std::string table() const;

 private:
  struct Row {
    std::string name;
    std::string op;
    double kernel_seconds = 0;
    /// The time in transfers and copies, which may overlap kernels, and includes waiting for peers.
    double transfer_seconds = 0;
    /// The FLOPs that the signatures count, however few a kernel gets by with.
    double flops = 0;
    /// Each kernel's FLOPs at a large product's rate, or one pass over its operands in memory, whichever is longer.
    double limit_seconds = 0;
  };

  Processor rates_;
  std::vector<Row> rows_;
  std::vector<size_t> row_of_group_;
  int loss_group_;
  double passes_per_step_;
  double samples_ = 0;
  double forward_seconds_ = 0;
  double kernel_seconds_ = 0;
};

}  // namespace soybean
