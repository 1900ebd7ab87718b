#pragma once

#include "engine/device/body.h"
#include "engine/device/cuda/launch.h"
#include "ops/dropout/dropout_body.h"
#include "ops/kernels/chain_body.h"

namespace soybean {

/// Two sums for each row, which are stored side by side as float64.
struct RowPairs {
  struct Sum {
    double first = 0;
    double second = 0;
    SOYBEAN_PORTABLE Sum operator+(Sum other) const { return {first + other.first, second + other.second}; }
  };

  template <typename At>
  SOYBEAN_PORTABLE void finish(const At& at, Sum sum) const {
    at.operands.template output<double>(0)[2 * at.offset] = sum.first;
    at.operands.template output<double>(0)[2 * at.offset + 1] = sum.second;
  }
};

/// x -> the sums of x and x²
struct RowMoments : RowPairs {
  template <typename At>
  SOYBEAN_PORTABLE Sum operator()(const At& at) const {
    const typename At::Values x = at.load(0);
    const double first = x[0];
    if constexpr (At::kWidth == 1) {
      return {first, first * first};
    } else {
      // Most GPUs are slow in float64. The distances from one element have no large mean, so float32 holds their sums.
      const typename At::Values gaps = each([&](float value) { return value - x[0]; }, x);
      const double sum = lane_sum(gaps);
      const double squares = lane_sum(each([](float gap) { return gap * gap; }, gaps));
      return {At::kWidth * first + sum, first * (At::kWidth * first + 2 * sum) + squares};
    }
  }
};

struct Normalising {
  /// One over the length of a whole row.
  double share = 1;
  float eps = 0;
  bool centres = true;
  bool has_weight = false;
  bool has_bias = false;

  /// The mean that is taken away, and the factor that follows.
  SOYBEAN_PORTABLE std::array<float, 2> statistics(const double* moments) const {
    const double mean = centres ? moments[0] * share : 0;
    const auto variance = static_cast<float>(moments[1] * share - mean * mean);
    return {static_cast<float>(mean), 1 / sqrtf((variance < 0 ? 0 : variance) + eps)};
  }

  template <typename At>
  SOYBEAN_PORTABLE typename At::Values weighted(const typename At::Values& values, const At& at, int weight) const {
    return has_weight ? each([](float a, float b) { return a * b; }, values, at.load_float(weight, at.column)) : values;
  }

  /// With the weight, and any bias, which is the input after it.
  template <typename At>
  SOYBEAN_PORTABLE typename At::Values finished(const typename At::Values& normal, const At& at, int weight) const {
    const typename At::Values y = weighted(normal, at, weight);
    return has_bias ? each([](float a, float b) { return a + b; }, y, at.load_float(weight + 1, at.column)) : y;
  }
};

/// x, moments, weight, bias -> y and, if there is a weight, the normalised x
struct NormBody : Normalising {
  std::array<float, 2> row = {};

  SOYBEAN_PORTABLE void begin_row(uint32_t number, const Operands& operands) {
    row = statistics(operands.input<double>(1) + 2 * int64_t{number});
  }

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    const typename At::Values normal = each([&](float x) { return (x - row[0]) * row[1]; }, at.load(0));
    if (has_weight) at.store(1, normal);
    return finished(normal, at, 2);
  }
};

/// normal, weight, bias -> y
struct NormAgainBody : Normalising {
  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    return finished(at.load(0), at, 1);
  }
};

/// dy, normal, weight -> with g = dy * weight, the sums of g and g * normal
struct NormGradientSums : RowPairs {
  Normalising norm;

  template <typename At>
  SOYBEAN_PORTABLE Sum operator()(const At& at) const {
    const typename At::Values g = norm.weighted(at.load(0), at, 2);
    return {lane_sum(g), lane_sum(each([](float a, float b) { return a * b; }, g, at.load(1)))};
  }
};

/// dy, normal, moments, those sums, weight -> dx
struct NormGradientBody : Normalising {
  float factor = 0;
  float shift = 0;
  float tilt = 0;

  SOYBEAN_PORTABLE void begin_row(uint32_t row, const Operands& operands) {
    const double* sums = operands.input<double>(3) + 2 * int64_t{row};
    factor = statistics(operands.input<double>(2) + 2 * int64_t{row})[1];
    shift = centres ? static_cast<float>(sums[0] * share) : 0;
    tilt = static_cast<float>(sums[1] * share);
  }

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    return each([&](float g, float normal) { return factor * (g - shift - normal * tilt); },
                weighted(at.load(0), at, 4), at.load(1));
  }
};

/// dy, normal -> the gradients of the weight and of any bias
struct NormParameterSums {
  static constexpr int kSums = 2;
  bool has_bias = false;

  template <typename At>
  SOYBEAN_PORTABLE std::array<typename At::Values, 2> operator()(const At& at) const {
    return {each([](float dy, float normal) { return dy * normal; }, at.load(0), at.load(1)), at.load(0)};
  }

  template <typename At>
  SOYBEAN_PORTABLE void finish(const At& at, std::array<double, 2> sums) const {
    at.store_float(0, {static_cast<float>(sums[0])});
    if (has_bias) at.store_float(1, {static_cast<float>(sums[1])});
  }
};

/// x -> x after any dropout. With the residual sum as its chain, it is the start of a kernel for a norm.
struct BranchBody : DropoutBody {
  explicit BranchBody(const DropoutBody& dropout = {RowOffsets({}, {})}) : DropoutBody(dropout) {}

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    return p > 0 ? DropoutBody::operator()(at) : at.load(0);
  }
};

SOYBEAN_ROW_PASS(BranchBody, RowMoments, NormBody);
SOYBEAN_ROW_PASS(ChainStart, NormGradientSums, NormGradientBody);
SOYBEAN_ROW_REDUCTION(RowMoments);
SOYBEAN_ELEMENTWISE(NormBody);
SOYBEAN_ELEMENTWISE(NormAgainBody);
SOYBEAN_ROW_REDUCTION(NormGradientSums);
SOYBEAN_ELEMENTWISE(NormGradientBody);
SOYBEAN_COLUMN_SUMS(NormParameterSums);

}  // namespace soybean
