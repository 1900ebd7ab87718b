#pragma once

#include <map>
#include <string>

#include "data/batch.h"
#include "engine/core/error.h"
#include "engine/runtime/feed.h"
#include "models/classifier.h"

namespace soybean {

/// How labels become the targets of a loss that takes those.
struct TargetRule {
  /// The rule for the classifier whose graph is `graph`.
  TargetRule(const Graph& graph, Loss rule);
  TargetRule() = default;

  /// Has class weights average 1 over `samples`, so that a mean over those divides by their summed weights.
  TargetRule normalised(const Batch& batch, int64_t samples) const;

  Loss loss;
  /// The shape of one sample's targets; empty if the loss takes labels.
  Shape shape;
  /// The shape of one sample, for each input that the data gives as a field.
  std::map<std::string, Shape> fields;
  double scale = 1;
};

/// Gives a batch to a classifier's inputs. The batch must outlive it.
class BatchFeed final : public Feed {
 public:
  explicit BatchFeed(const BatchSource& batch, TargetRule rule = {}, bool repeats = false)
      : batch_(batch), rule_(std::move(rule)), repeats_(repeats) {}

  const PixelScale* pixel_scale(const std::string& name) const override {
    return name == kSamplesInput ? batch_.pixel_scale() : nullptr;
  }
  bool repeats() const override { return repeats_; }

  void fill(const std::string& name, const Box& box, ElementPointer tile) const override;

 private:
  const BatchSource& batch_;
  TargetRule rule_;
  bool repeats_;
};

}  // namespace soybean
