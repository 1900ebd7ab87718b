#pragma once

#include <span>
#include <string_view>

#include "data/dataset.h"

namespace soybean {

class Batch;

/// The samples and labels of one batch. Any number of threads may read it at once.
class BatchSource {
 public:
  virtual ~BatchSource() = default;
  /// Set if the samples are 8-bit levels, and not float32.
  virtual const PixelScale* pixel_scale() const { return nullptr; }
  /// Writes a box of samples[n, ...] as a tile.
  virtual void read_samples(const Box& box, ElementPointer tile) const = 0;
  /// The batch, for reading anything but the samples' values.
  virtual const Batch& batch() const = 0;
};

/// The samples at some consecutive positions of an order. The data and the order must outlive it.
class Batch final : public BatchSource {
 public:
  /// An empty `order` is the data's own. `augmentation` is the epoch's, or nothing for none.
  Batch(const Dataset& data, std::span<const int64_t> order, int64_t first, std::optional<Random> augmentation = {})
      : data_(data), order_(order), first_(first), augmentation_(augmentation) {}

  void read_samples(const Box& box, ElementPointer tile) const override;
  const Batch& batch() const override { return *this; }
  const Dataset& data() const { return data_; }
  void read_labels(Range samples, int32_t* labels) const;

  /// Writes a box of a field whose samples have this shape, as a tile of float32 or int32.
  void read_field(const std::string& name, const Shape& sample, const Box& box, ElementPointer tile) const;
  /// The samples of the data that the batch's sample `i` is made of.
  Blend blend(int64_t i) const {
    return augmentation_ ? data_.blend(sample_at(i), augmentation_->fork(sample_at(i))) : Blend{sample_at(i)};
  }
  /// Writes a box of the batch's sample `i`, as Dataset::read does.
  void read(int64_t i, const Box& box, float* tile) const;

 private:
  int64_t sample_at(int64_t i) const { return order_.empty() ? first_ + i : order_[first_ + i]; }

  const Dataset& data_;
  std::span<const int64_t> order_;
  int64_t first_;
  std::optional<Random> augmentation_;
};

}  // namespace soybean
