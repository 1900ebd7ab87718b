#include "data/batch.h"

#include <algorithm>
#include "engine/core/host_tensor.h"
#include "engine/core/parallel.h"

namespace soybean {

void Batch::read_samples(const Box& box, ElementPointer tile) const {
  Box one = box;
  one[0] = {0, 1};
  parallel_for(box.size(0), one.volume(), [&](Range part) {
    for (int64_t i = part.begin; i < part.end; ++i) read(box[0].begin + i, one, tile.as<float>() + i * one.volume());
  });
}

void Batch::read_labels(Range samples, int32_t* labels) const {
  for (int64_t i = 0; i < samples.size(); ++i)
    labels[i] = static_cast<int32_t>(data_.label(sample_at(samples.begin + i)));
}

void Batch::read_field(const std::string& name, const Shape& sample, const Box& box, ElementPointer tile) const {
  Box one = box;
  one[0] = {0, 1};
  Shape shape = sample;
  shape.insert(shape.begin(), 1);
  HostTensor whole(shape);
  for (int64_t i = 0; i < box.size(0); ++i) {
    data_.read_field(sample_at(box[0].begin + i), name, whole.values);
    const std::vector<float> part = whole.tile(one);
    const ElementPointer target = tile + i * one.volume();
    if (tile.type == ElementType::Float32) std::ranges::copy(part, target.as<float>());
    if (tile.type == ElementType::Int32)
      std::ranges::transform(part, target.as<int32_t>(), [](float value) { return static_cast<int32_t>(value); });
  }
}

void Batch::read(int64_t i, const Box& box, float* tile) const {
  const int64_t sample = sample_at(i);
  data_.read(sample, box, augmentation_ ? std::optional(augmentation_->fork(sample)) : std::nullopt, tile);
}

}  // namespace soybean
