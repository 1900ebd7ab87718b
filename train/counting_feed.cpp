#include "train/counting_feed.h"

#include <algorithm>
#include <vector>

namespace soybean {

CountingFeed::CountingFeed(const Feed& feed, const Network& network, int64_t samples) : ForwardingFeed(feed) {
  if (!network.counted_labels) return;
  Shape shape = network.counted_labels->shape;
  shape[0] = samples;
  std::vector<int32_t> labels(volume(shape));
  feed.fill(network.counted_labels->name, Box(shape, StorageOrder::RowMajor), labels.data());
  counted_ = std::ranges::count_if(labels, [](int32_t label) { return label >= 0; });
  if (counted_ > 0) weight_ = static_cast<float>(static_cast<double>(labels.size()) / static_cast<double>(counted_));
}

void CountingFeed::fill(const std::string& name, const Box& box, ElementPointer tile) const {
  if (name != kLabelWeightsInput) return ForwardingFeed::fill(name, box, tile);
  std::fill_n(tile.as<float>(), box.volume(), weight_);
}

}  // namespace soybean
