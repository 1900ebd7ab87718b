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

SOYBEAN_ELEMENTWISE(FactorBody);
SOYBEAN_COLUMN_SUMS(FactorGradientSums);

}  // namespace soybean
