#pragma once

#include "engine/device/cuda/launch.h"

namespace soybean {

/// The sums of the first input, each times `weight`. They are stored as float32, or as the tile's type if `narrow`.
struct PlainSums {
  static constexpr int kSums = 1;

  double weight = 1;
  bool narrow = false;

  template <typename At>
  SOYBEAN_PORTABLE std::array<typename At::Values, 1> operator()(const At& at) const {
    return {at.load(0)};
  }

  template <typename At>
  SOYBEAN_PORTABLE void finish(const At& at, std::array<double, 1> sums) const {
    const Pack<1> sum{static_cast<float>(sums[0] * weight)};
    narrow ? at.store(0, sum) : at.store_float(0, sum);
  }
};

/// For each row, `weight` times the sum of the first input's elements, or of their squares.
struct RowTotal {
  using Sum = double;

  double weight = 1;
  bool squares = false;

  template <typename At>
  SOYBEAN_PORTABLE double operator()(const At& at) const {
    return lane_sum(each([&](float x) { return squares ? x * x : x; }, at.load(0)));
  }

  template <typename At>
  SOYBEAN_PORTABLE void finish(const At& at, double sum) const {
    at.store_float(0, {static_cast<float>(sum * weight)});
  }
};

SOYBEAN_COLUMN_SUMS(PlainSums);
SOYBEAN_ROW_REDUCTION(RowTotal);

}  // namespace soybean
