#pragma once

#include <span>
#include <string_view>

#include "data/dataset.h"
#include "engine/runtime/feed.h"

namespace soybean {

/// The inputs of a graph that a Batch feeds: samples[n, ...] and labels[n].
inline constexpr std::string_view kSamplesInput = "samples";
inline constexpr std::string_view kLabelsInput = "labels";

/// The samples at some consecutive places of an order. The data and the order must outlive it.
class Batch final : public Feed {
 public:
  /// An empty `order` is the data's own. `augmentation` is the epoch's, or nothing for none.
  Batch(const Dataset& data, std::span<const int64_t> order, int64_t first, std::optional<Random> augmentation = {})
      : data_(data), order_(order), first_(first), augmentation_(augmentation) {}

  void fill(const Placement& input, float* tile) const override;
  /// The batch's sample `i`, as Dataset::read gives it.
  void read(int64_t i, const Box& box, float* tile) const;

 private:
  int64_t sample_at(int64_t i) const { return order_.empty() ? first_ + i : order_[first_ + i]; }

  const Dataset& data_;
  std::span<const int64_t> order_;
  int64_t first_;
  std::optional<Random> augmentation_;
};

}  // namespace soybean
