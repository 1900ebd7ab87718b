#include "data/batch.h"

#include "engine/core/parallel.h"

namespace soybean {

void Batch::fill(const Placement& input, float* tile) const {
  Box one = input.box;
  one[0] = {0, 1};
  const bool labels = input.name == kLabelsInput;
  parallel_for(input.box.size(0), one.volume(), [&](Range part) {
    for (int64_t i = part.begin; i < part.end; ++i) {
      if (labels) {
        tile[i] = static_cast<float>(data_.label(sample_at(input.box[0].begin + i)));
      } else {
        read(input.box[0].begin + i, one, tile + i * one.volume());
      }
    }
  });
}

void Batch::read(int64_t i, const Box& box, float* tile) const {
  const int64_t sample = sample_at(i);
  data_.read(sample, box, augmentation_ ? std::optional(augmentation_->fork(sample)) : std::nullopt, tile);
}

}  // namespace soybean
