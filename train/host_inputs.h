#pragma once

#include <string>

#include "engine/comm/job.h"
#include "engine/runtime/feed.h"
#include "train/model_graphs.h"
#include "train/session.h"

namespace soybean {

/// Feeds a step from whole tensors in the caller's memory, which must outlive it.
class HostInputs final : public Feed {
 public:
  /// Throws InputError, on every rank, unless all give the same `inputs`, and those have the names, types and shapes
  /// that the graphs of `mode` read, with every label in range.
  HostInputs(const Inputs& inputs, const ModelGraphs& graphs, Mode mode, Job& job);

  int64_t samples() const { return samples_; }
  void fill(const std::string& name, const Box& box, ElementPointer tile) const override {
    inputs_.at(name).read_tile(box, tile);
  }

 private:
  const Inputs& inputs_;
  int64_t samples_ = 0;
};

}  // namespace soybean
