#pragma once

#include <cmath>

#include "ops/kernels/parameter_body.h"

namespace soybean {

/// sum, g -> sum
struct AccumulateBody {
  bool is_first = false;

  SOYBEAN_PORTABLE void prepare(const PassState& pass) { is_first = pass.first_sample == 0; }

  template <typename At>
  SOYBEAN_PORTABLE void operator()(const At& at) const {
    at.store_float(
        0, each([&](float earlier, float g) { return (is_first ? 0 : earlier) + g; }, at.load_float(0), at.load(1)));
  }
};

/// `count` scalars -> their sum
struct ScalarSumBody {
  static constexpr bool kOneByOne = true;
  static constexpr bool kFloat32 = true;

  int count = 0;

  template <typename At>
  SOYBEAN_PORTABLE void operator()(const At& at) const {
    float sum = 0;
    for (int i = 0; i < count; ++i) sum += at.element(i, 0);
    at.store(0, {sum});
  }
};

/// squares -> norm, factor
struct ClipFactorBody {
  static constexpr bool kOneByOne = true;
  static constexpr bool kFloat32 = true;

  float limit = 0;

  template <typename At>
  SOYBEAN_PORTABLE void operator()(const At& at) const {
    const float norm = sqrtf(at.element(0, 0));
    const float factor = limit / (norm + 1e-6F);
    at.store(0, {norm});
    // Written so that NaN stays NaN.
    at.store(1, {factor > 1 ? 1 : factor});
  }
};

SOYBEAN_PARAMETER_BODY(AccumulateBody);
SOYBEAN_ELEMENTWISE(ScalarSumBody);
SOYBEAN_ELEMENTWISE(ClipFactorBody);

}  // namespace soybean
