#include "data/mixing.h"

#include <cmath>
#include <random>

namespace soybean {
namespace {

/// A draw from Beta(α, α).
double draw_share(double alpha, const Random& random) {
  std::minstd_rand engine(random.bits(0));
  std::gamma_distribution<double> gamma(alpha);
  const double own = gamma(engine);
  const double sum = own + gamma(engine);
  return sum > 0 ? own / sum : 1;
}

class MixedData final : public DataView {
 public:
  MixedData(std::shared_ptr<const Dataset> data, Mixing mixing, Shape input)
      : DataView(std::move(data)), mixing_(mixing), input_(std::move(input)) {}

  Blend blend(int64_t sample, const Random& augmentation) const override { return draw(sample, augmentation).blend; }

  void read(int64_t sample, const Box& box, const std::optional<Random>& augmentation, float* tile) const override {
    DataView::read(sample, box, augmentation, tile);
    if (!augmentation) return;
    const auto [blend, patch] = draw(sample, *augmentation);
    Box part = box;
    for (int dim = 2; dim < box.rank() && patch; ++dim) part[dim] = intersect(box[dim], (*patch)[dim - 2]);
    if (part.empty()) return;
    thread_local std::vector<float> other;
    other.resize(box.volume());
    DataView::read(blend.partner, box, augmentation->fork("partner"), other.data());
    if (!patch) {
      for (size_t i = 0; i < other.size(); ++i) tile[i] = blend.share * tile[i] + (1 - blend.share) * other[i];
      return;
    }
    for (int64_t row = part[2].begin; row < part[2].end; ++row) {
      const int64_t first = ((row - box[2].begin) * box.size(3) + part[3].begin - box[3].begin) * box.size(1);
      std::copy_n(&other[first], part.size(3) * box.size(1), tile + first);
    }
  }

 private:
  struct Draw {
    Blend blend;
    /// For cutmix, the rows and the columns that are the partner's.
    std::optional<std::array<Range, 2>> patch = {};
  };

  Draw draw(int64_t sample, const Random& augmentation) const {
    const Random random = augmentation.fork("mixing");
    const bool cuts = mixing_.cutmix > 0 && (mixing_.mixup == 0 || random.uniform(0) < 0.5F);
    const double share = draw_share(cuts ? mixing_.cutmix : mixing_.mixup, random.fork("share"));
    const int64_t partner = random.below(1, size());
    if (!cuts) return {{sample, partner, static_cast<float>(share)}};
    std::array<Range, 2> patch;
    for (int axis = 0; axis < 2; ++axis) {
      const int64_t extent = input_[axis + 1];
      const int64_t centre = random.below(2 + axis, extent);
      const auto half = static_cast<int64_t>(std::sqrt(1 - share) * static_cast<double>(extent) / 2);
      patch[axis] = intersect({centre - half, centre + half}, {0, extent});
    }
    // The image's edge may have cut the patch.
    const auto area = static_cast<float>(patch[0].size() * patch[1].size());
    return {{sample, partner, 1 - area / static_cast<float>(input_[1] * input_[2])}, patch};
  }

  Mixing mixing_;
  Shape input_;
};

}  // namespace

std::unique_ptr<Dataset> make_mixed_data(std::unique_ptr<Dataset> data, Mixing mixing, const Shape& input) {
  if (!mixing.is_on() || data->size() == Dataset::kEndless) return data;
  return std::make_unique<MixedData>(std::move(data), mixing, input);
}

}  // namespace soybean
