#pragma once

#include <array>

#include "ops/kernels/reduction_body.h"

namespace soybean {

/// a, b -> y, where each row of b, which is float32, serves `rows` rows of a.
struct FactorBody {
  Divisor rows;
  int64_t channels = 1;

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    return each([](float a, float b) { return a * b; }, at.load(0),
                at.load_float(1, rows.quotient(at.row) * channels + at.column));
  }
};

/// dy, a -> db
struct FactorGradientSums : PlainSums {
  template <typename At>
  SOYBEAN_PORTABLE std::array<typename At::Values, 1> operator()(const At& at) const {
    return {each([](float dy, float a) { return dy * a; }, at.load(0), at.load(1))};
  }
};

inline constexpr int kMostAffineChannels = 16;

/// x -> y
struct AffineBody {
  static constexpr int kCoefficients = 2;

  std::array<float, kMostAffineChannels> scale{};
  std::array<float, kMostAffineChannels> shift{};
  int64_t first_channel = 0;
  /// 0 where the first numbers serve every channel, and otherwise 1.
  int64_t step = 0;

  template <typename At>
  SOYBEAN_PORTABLE std::array<float, 2> coefficients(const At& at) const {
    const int64_t c = (first_channel + at.column) * step;
    return {scale[c], shift[c]};
  }

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    return each([](float x, float gain, float bias) { return gain * x + bias; }, at.load(0), at.coefficients[0],
                at.coefficients[1]);
  }
};

SOYBEAN_ELEMENTWISE(FactorBody);
SOYBEAN_COLUMN_SUMS(FactorGradientSums);
SOYBEAN_ELEMENTWISE(AffineBody);

}  // namespace soybean
