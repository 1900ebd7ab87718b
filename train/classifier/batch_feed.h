#pragma once

#include <string>

#include "data/batch.h"
#include "engine/core/error.h"
#include "engine/runtime/feed.h"
#include "models/classifier.h"

namespace soybean {

/// Gives a batch to a classifier's two inputs. The batch must outlive it.
class BatchFeed final : public Feed {
 public:
  explicit BatchFeed(const BatchSource& batch, bool repeats = false) : batch_(batch), repeats_(repeats) {}

  const PixelScale* pixel_scale(const std::string& name) const override {
    return name == kSamplesInput ? batch_.pixel_scale() : nullptr;
  }
  bool repeats() const override { return repeats_; }

  void fill(const std::string& name, const Box& box, ElementPointer tile) const override {
    if (name == kLabelsInput) return batch_.read_labels(box[0], tile.as<int32_t>());
    SOYBEAN_ASSERT(name == kSamplesInput && box.order() == unmarked_order(box.rank()));
    batch_.read_samples(box, tile);
  }

 private:
  const BatchSource& batch_;
  bool repeats_;
};

}  // namespace soybean
