#pragma once

#include "engine/runtime/feed.h"
#include "models/network.h"

namespace soybean {

/// Gives a step's inputs and, for a loss that is a mean over the labels that are not ignored, what each of those
/// weighs. That takes all of the step's labels, which no one tile or micro-batch has. The feed must outlive it.
class CountingFeed final : public ForwardingFeed {
 public:
  /// `network` is that of any of the step's passes.
  CountingFeed(const Feed& feed, const Network& network, int64_t samples);

  /// 0 for any other loss.
  int64_t counted() const { return counted_; }
  void fill(const std::string& name, const Box& box, ElementPointer tile) const override;

 private:
  int64_t counted_ = 0;
  float weight_ = 0;
};

}  // namespace soybean
