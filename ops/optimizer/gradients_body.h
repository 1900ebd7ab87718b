#pragma once

#include <cmath>

#include "ops/kernels/parameter_body.h"
#include "ops/kernels/reduction_body.h"

namespace soybean {

/// sum, g -> sum
struct AccumulateBody {
  /// The index of the fed settings that give the weights of the two terms. With -1, the sum starts with each step.
  int fed = -1;
  float kept = 1;
  float weight = 1;

  SOYBEAN_PORTABLE void prepare(const PassState& pass) {
    const bool is_fed = fed >= 0 && pass.updates != nullptr;
    kept = is_fed ? pass.updates[fed].momentum : pass.first_sample == 0 ? 0 : 1;
    weight = is_fed ? pass.updates[fed].gradient_scale : 1;
  }

  template <typename At>
  SOYBEAN_PORTABLE void operator()(const At& at) const {
    const auto add = [&](float earlier, float g) { return (kept == 0 ? 0 : kept * earlier) + weight * g; };
    at.store_float(0, each(add, at.load_float(0), at.load(1)));
  }
};

/// A gradient among several whose norms are found together. Each is cut into rows of kColumns.
struct NormedGradient {
  static constexpr int64_t kColumns = 16384;

  const float* values = nullptr;
  int64_t elements = 0;
  /// Its rows, among those of all the gradients.
  int64_t first_row = 0;
  int64_t rows = 0;
  float* squares = nullptr;
};

/// -> the sum of the squares in each row of each gradient
struct GradientRowSquares : RowTotal {
  /// In the GPU's memory, in the order of their rows.
  const NormedGradient* gradients = nullptr;
  int count = 0;
  const float* values = nullptr;
  int64_t start = 0;
  int64_t left = 0;

  SOYBEAN_PORTABLE void begin_row(uint32_t row) {
    int first = 0;
    for (int end = count; end - first > 1;) {
      const int middle = (first + end) / 2;
      (gradients[middle].first_row <= row ? first : end) = middle;
    }
    values = gradients[first].values;
    start = (row - gradients[first].first_row) * NormedGradient::kColumns;
    left = gradients[first].elements - start;
  }

  template <typename At>
  SOYBEAN_PORTABLE double operator()(const At& at) const {
    const auto* from = reinterpret_cast<const typename At::Element*>(values) + start;
    if (at.column >= left) return 0;
    const bool is_whole = at.column + At::kWidth <= left && reinterpret_cast<uintptr_t>(from) % 16 == 0;
    const typename At::Values x = is_whole ? load_pack<At::kWidth>(from + at.column) : At::by_lane([&](int lane) {
      return at.column + lane < left ? static_cast<float>(from[at.column + lane]) : 0;
    });
    return lane_sum(each([](float value) { return value * value; }, x));
  }
};

/// Those sums -> each gradient's. There is a row for each gradient.
struct GradientSquares {
  static constexpr bool kOneByOne = true;
  static constexpr bool kFloat32 = true;
  using Sum = double;
  const NormedGradient* gradients = nullptr;

  template <typename At>
  SOYBEAN_PORTABLE double operator()(const At& at) const {
    const NormedGradient& gradient = gradients[at.row];
    return at.column < gradient.rows ? at.element(0, gradient.first_row + at.column) : 0;
  }

  template <typename At>
  SOYBEAN_PORTABLE void finish(const At& at, double sum) const {
    *gradients[at.row].squares = static_cast<float>(sum);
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
SOYBEAN_ROW_REDUCTION(GradientRowSquares);
SOYBEAN_ROW_REDUCTION(GradientSquares);
SOYBEAN_PARAMETER_BODY(ScalarSumBody);
SOYBEAN_ELEMENTWISE(ClipFactorBody);

}  // namespace soybean
