#pragma once

#include <memory>

#include "data/dataset.h"

namespace soybean {

/// The α of mixup (Zhang et al., 2018) and of cutmix (Yun et al., 2019); 0 for none. With both, each sample gets one.
struct Mixing {
  double mixup = 0;
  double cutmix = 0;

  bool is_on() const { return mixup > 0 || cutmix > 0; }
};

/// Under augmentation, blends each sample with a partner. That comes from all of the data and not from its batch, so it
/// depends on nothing but the sample and the augmentation. `input` is a sample's shape. Endless data is left as it is.
std::unique_ptr<Dataset> make_mixed_data(std::unique_ptr<Dataset> data, Mixing mixing, const Shape& input);

}  // namespace soybean
