#include "data/dataset.h"

#include <vector>

#include <bit>
#include "engine/core/box_op.h"
#include "engine/core/error.h"
#include "engine/core/text.h"

namespace soybean {
namespace {

/// Each sample is a stretch of one pool of noise: drawing fresh noise for each would starve a GPU.
class SyntheticData final : public Dataset {
 public:
  SyntheticData(Shape sample, int64_t classes, uint64_t seed)
      : classes_(classes), random_(Random(seed).fork("synthetic data")) {
    sample.insert(sample.begin(), 1);
    whole_ = Box(sample);
    pool_.resize(whole_.volume() + kStarts);
    random_.fork("noise").fill_normal(pool_);
  }

  int64_t size() const override { return kEndless; }
  std::string source() const override { return "synthetic data"; }
  int64_t label(int64_t sample) const override { return random_.below(2 * sample, classes_); }

  void read(int64_t sample, const Box& box, const std::optional<Random>& /*augmentation*/, float* tile) const override {
    copy_tile(whole_, pool_.data() + random_.below(2 * sample + 1, kStarts), box, tile);
  }

 private:
  static constexpr int64_t kStarts = 1 << 16;

  int64_t classes_;
  Random random_;
  Box whole_;
  std::vector<float> pool_;
};

class Subset final : public DataView {
 public:
  Subset(std::shared_ptr<const Dataset> data, std::vector<int64_t> samples, std::vector<int64_t> labels)
      : DataView(std::move(data)), samples_(std::move(samples)), labels_(std::move(labels)) {}

  int64_t size() const override { return std::ssize(samples_); }
  int64_t label(int64_t sample) const override {
    const int64_t label = DataView::label(sample);
    return labels_.empty() ? label : labels_[label];
  }

 private:
  int64_t own(int64_t sample) const override { return samples_[sample]; }

  std::vector<int64_t> samples_;
  std::vector<int64_t> labels_;
};

class ChosenTargets final : public DataView {
 public:
  ChosenTargets(std::shared_ptr<const Dataset> data, const std::vector<int64_t>& order)
      : DataView(std::move(data)), each_(order.size()) {
    for (int64_t sample = 0; sample < DataView::size(); ++sample) {
      for (const int64_t place : order) targets_.push_back(DataView::target(sample)[place]);
    }
  }

  std::span<const float> target(int64_t sample) const override {
    return std::span(targets_).subspan(sample * each_, each_);
  }

 private:
  size_t each_;
  std::vector<float> targets_;
};

}  // namespace

void Dataset::read(int64_t /*sample*/, const Box& /*box*/, const std::optional<Random>& /*augmentation*/,
                   float* /*tile*/) const {
  throw RunError("{} has only fields, and no samples", source());
}

void Dataset::read_field(int64_t sample, const std::string& /*name*/, std::span<float> values) const {
  SOYBEAN_ASSERT(target(sample).size() == values.size());
  std::ranges::copy(target(sample), values.begin());
}

std::string data_in_words(const Dataset& data) {
  if (data.size() == Dataset::kEndless) return "endless samples";
  Random hash(0);
  for (int64_t sample = 0; sample < data.size(); ++sample) {
    hash = hash.fork(data.label(sample));
    for (const float target : data.target(sample)) hash = hash.fork(std::bit_cast<uint32_t>(target));
  }
  // Only a few samples' marks count, so that a damaged file can nearly always be replaced.
  constexpr int64_t kMarks = 8;
  for (int64_t i = 0; i < kMarks; ++i) hash = hash.fork(data.mark(i * data.size() / kMarks));
  return fmt::format("{} ({})", plural(data.size(), "sample"), short_hash(hash.bits(0)));
}

int64_t count_classes(const Dataset& data, int64_t most) {
  int64_t largest = 0;
  for (int64_t sample = 0; sample < data.size(); ++sample) {
    largest = std::max(largest, data.label(sample));
    if (largest < most) continue;
    throw InputError("{}: sample {} has label {}, but a model has at most {} classes. Mend the label.", data.source(),
                     sample, largest, most);
  }
  return largest + 1;
}

void check_labels(const Dataset& data, int64_t classes) {
  if (data.size() == Dataset::kEndless) return;
  for (int64_t sample = 0; sample < data.size(); ++sample) {
    const int64_t label = data.label(sample);
    if (label >= 0 && label < classes) continue;
    throw InputError("{}: sample {} has label {}, but the model's {} classes are 0 to {}. {}", data.source(), sample,
                     label, classes, classes - 1,
                     label < 0 ? "Mend the label." : "Pass --classes auto, or mend the label.");
  }
}

std::unique_ptr<Dataset> make_subset(std::shared_ptr<const Dataset> data, std::vector<int64_t> samples,
                                     std::vector<int64_t> labels) {
  return std::make_unique<Subset>(std::move(data), std::move(samples), std::move(labels));
}

std::unique_ptr<Dataset> choose_targets(std::shared_ptr<const Dataset> data, const std::vector<int64_t>& order) {
  return std::make_unique<ChosenTargets>(std::move(data), order);
}

void copy_tile(const Box& whole, ConstElementPointer from, const Box& box, ElementPointer tile) {
  SOYBEAN_ASSERT(from.type == tile.type);
  const ConstElementPointer first = from + whole.offset_of(box);
  const BoxOp copy = BoxOp::strided(box, box, whole, whole);
  for (int64_t row = 0, rows = copy.row_count(); row < rows; ++row) {
    std::copy_n((first + copy.row_start(row, copy.first_steps)).bytes, copy.length * element_bytes(tile.type),
                (tile + row * copy.length).bytes);
  }
}

std::unique_ptr<Dataset> make_synthetic_data(const Shape& sample, int64_t classes, uint64_t seed) {
  return std::make_unique<SyntheticData>(sample, classes, seed);
}

}  // namespace soybean
