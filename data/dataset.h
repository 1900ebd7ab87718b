#pragma once

#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <span>
#include "engine/core/box.h"
#include "engine/core/element_type.h"
#include "engine/core/pixel_scale.h"
#include "engine/core/random.h"

namespace soybean {

/// What a sample is made of in training: `share` of itself, and the rest of a partner.
struct Blend {
  int64_t sample = 0;
  int64_t partner = sample;
  float share = 1;
};

/// What each of some samples should give: a label, and perhaps numbers.
struct Answers {
  std::vector<int64_t> labels;
  /// Equally many numbers for each sample, whose label is then 0.
  std::vector<float> targets = {};

  std::span<const float> target(int64_t sample) const {
    const size_t each = targets.empty() ? 0 : targets.size() / labels.size();
    return std::span(targets).subspan(sample * each, each);
  }
};

/// Labelled samples of one shape. Any number of threads may read it at once.
class Dataset {
 public:
  static constexpr int64_t kEndless = std::numeric_limits<int64_t>::max();

  virtual ~Dataset() = default;

  /// The number of samples: at least 1, or kEndless.
  virtual int64_t size() const = 0;
  /// The file that the labels came from, for messages.
  virtual std::string source() const = 0;

  virtual int64_t label(int64_t sample) const = 0;
  /// A sample's targets, row-major, for data that has numbers in place of labels; otherwise empty.
  virtual std::span<const float> target(int64_t /*sample*/) const { return {}; }
  /// The sample's own file, if it has one.
  virtual std::string path(int64_t /*sample*/) const { return ""; }
  /// What `read` makes of a sample with this augmentation.
  virtual Blend blend(int64_t sample, const Random& /*augmentation*/) const { return {sample}; }
  /// Writes part of a sample as a tile. `box` is a box of the model's input with one sample, [0:1, ...]. With
  /// `augmentation`, the sample is altered at random as the model file asks. Only data that `needs_loader` may throw.
  virtual void read(int64_t sample, const Box& box, const std::optional<Random>& augmentation, float* tile) const;

  /// All of a sample's values for another input (fields.h), row-major. By default they are its targets.
  virtual void read_field(int64_t sample, const std::string& name, std::span<float> values) const;
  /// Whether reading is real work, such as decoding or resizing, to be done ahead on threads of its own.
  virtual bool needs_loader() const { return false; }
  /// For data that `needs_loader`: how levels from 0 to 255 give its values, if they are those of images.
  virtual std::optional<PixelScale> pixel_scale() const { return std::nullopt; }
  /// A few bytes that tell a sample from another data set's, wherever the data lies. They are quick to get.
  virtual std::string mark(int64_t /*sample*/) const { return ""; }
};

/// Passes every call on to other data, whose sample `own(i)` is its sample i.
class DataView : public Dataset {
 public:
  explicit DataView(std::shared_ptr<const Dataset> data) : data_(std::move(data)) {}

  int64_t size() const override { return data_->size(); }
  std::string source() const override { return data_->source(); }
  int64_t label(int64_t sample) const override { return data_->label(own(sample)); }
  std::span<const float> target(int64_t sample) const override { return data_->target(own(sample)); }
  std::string path(int64_t sample) const override { return data_->path(own(sample)); }
  bool needs_loader() const override { return data_->needs_loader(); }
  std::optional<PixelScale> pixel_scale() const override { return data_->pixel_scale(); }
  std::string mark(int64_t sample) const override { return data_->mark(own(sample)); }
  void read(int64_t sample, const Box& box, const std::optional<Random>& augmentation, float* tile) const override {
    data_->read(own(sample), box, augmentation, tile);
  }
  void read_field(int64_t sample, const std::string& name, std::span<float> values) const override {
    data_->read_field(own(sample), name, values);
  }

 private:
  virtual int64_t own(int64_t sample) const { return sample; }

  std::shared_ptr<const Dataset> data_;
};

/// "60,000 samples (hash 1a2b3c4d)", with a hash of all labels and a few marks. Checkpoints store it, so it must not
/// change.
std::string data_in_words(const Dataset& data);

/// One more than the largest label of a finite data set. Throws InputError if that is over `most`.
int64_t count_classes(const Dataset& data, int64_t most);

/// Throws InputError, naming the sample, unless every label of `data` is from 0 to classes - 1.
void check_labels(const Dataset& data, int64_t classes);

/// The `samples` of `data`, in that order. If there are `labels`, label i becomes `labels[i]`.
std::unique_ptr<Dataset> make_subset(std::shared_ptr<const Dataset> data, std::vector<int64_t> samples,
                                     std::vector<int64_t> labels = {});

/// `data` with only these of its targets, in this order.
std::unique_ptr<Dataset> choose_targets(std::shared_ptr<const Dataset> data, const std::vector<int64_t>& order);

/// Copies `box` out of a larger tile, `whole`.
void copy_tile(const Box& whole, ConstElementPointer from, const Box& box, ElementPointer tile);

/// Endless Gaussian noise with random labels. `sample` is one sample's shape.
std::unique_ptr<Dataset> make_synthetic_data(const Shape& sample, int64_t classes, uint64_t seed);

}  // namespace soybean
