#pragma once

#include <cmath>

#include "ops/activation/activation_body.h"
#include "ops/kernels/parameter_body.h"

namespace soybean {

/// x -> moments[c, 2]: this tile's share of the mean of x and of its square, as doubles. Terms are summed as distances
/// from the channel's first value, so that float32 loses nothing to a mean that is far from zero.
struct MomentSums {
  static constexpr int kSums = 2;
  static constexpr int kCoefficients = 1;

  double rows = 0;
  /// One over the number of values in a whole channel.
  double share = 0;

  template <typename At>
  SOYBEAN_PORTABLE std::array<float, 1> coefficients(const At& at) const {
    return {at.element(0, at.column)};
  }

  template <typename At>
  SOYBEAN_PORTABLE std::array<typename At::Values, 2> operator()(const At& at) const {
    const auto distance = each([](float x, float first) { return x - first; }, at.load(0), at.coefficients[0]);
    return {distance, each([](float d) { return d * d; }, distance)};
  }

  template <typename At>
  SOYBEAN_PORTABLE void finish(const At& at, std::array<double, 2> sums) const {
    const double first = at.element(0, at.column);
    double* moments = at.operands.template output<double>(0) + 2 * at.column;
    moments[0] = share * (rows * first + sums[0]);
    moments[1] = share * ((rows * first + 2 * sums[0]) * first + sums[1]);
  }
};

/// Reads a channel's statistics from the inputs that start at `input`: the moments, or a mean and a variance.
struct Statistics {
  struct OfChannel {
    float mean;
    float variance;
    /// 1 / sqrt(variance + eps)
    float scale;
  };

  float eps = 0;
  bool from_moments = true;

  SOYBEAN_PORTABLE OfChannel of(const Operands& t, int input, int64_t channel) const {
    OfChannel found{};
    if (from_moments) {
      const double* moments = t.input<double>(input) + 2 * channel;
      const double variance = moments[1] - moments[0] * moments[0];
      found = {static_cast<float>(moments[0]), variance < 0 ? 0 : static_cast<float>(variance), 0};
    } else {
      found = {t.inputs[input][channel], t.inputs[input + 1][channel], 0};
    }
    found.scale = 1 / sqrtf(found.variance + eps);
    return found;
  }
};

/// x, weight, bias, statistics -> y, and from moments also partial sums of the mean and the variance.
struct BatchNormBody {
  static constexpr int kCoefficients = 3;

  Statistics statistics;
  /// Of the tiles that share a channel, one gives its whole statistics, and the others zeros.
  bool is_first = false;

  template <typename At>
  SOYBEAN_PORTABLE std::array<float, 3> coefficients(const At& at) const {
    const Statistics::OfChannel channel = statistics.of(at.operands, 3, at.column);
    return {channel.mean, at.operands.inputs[1][at.column] * channel.scale, at.operands.inputs[2][at.column]};
  }

  template <typename At>
  SOYBEAN_PORTABLE void once(const At& at) const {
    if (!statistics.from_moments) return;
    const Statistics::OfChannel channel = statistics.of(at.operands, 3, at.column);
    at.operands.outputs[1][at.column] = is_first ? channel.mean : 0;
    at.operands.outputs[2][at.column] = is_first ? channel.variance : 0;
  }

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    return each([](float x, float mean, float gain, float bias) { return (x - mean) * gain + bias; }, at.load(0),
                at.coefficients[0], at.coefficients[1], at.coefficients[2]);
  }
};

/// A batch norm and then a gate, such as SiLU; or, with dy as one more input, a batch norm and then the gate's
/// gradient.
template <bool kIsGradient>
struct GatedNormBody : BatchNormBody {
  SelfGate gate;

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    const auto normed = BatchNormBody::operator()(at);
    if constexpr (kIsGradient) {
      const auto dys = at.load(statistics.from_moments ? 4 : 5);
      return each([&](float dy, float x) { return dy * gate.slope(x); }, dys, normed);
    } else {
      return each([&](float x) { return gate.value(x); }, normed);
    }
  }
};

/// dy, x, statistics -> dweight, dbias, and from moments also both together as sums[c, 2].
struct BatchNormSums {
  static constexpr int kSums = 2;
  static constexpr int kCoefficients = 1;

  Statistics statistics;

  template <typename At>
  SOYBEAN_PORTABLE std::array<float, 1> coefficients(const At& at) const {
    return {statistics.of(at.operands, 2, at.column).mean};
  }

  template <typename At>
  SOYBEAN_PORTABLE std::array<typename At::Values, 2> operator()(const At& at) const {
    const auto dys = at.load(0);
    return {each([](float dy, float x, float mean) { return dy * (x - mean); }, dys, at.load(1), at.coefficients[0]),
            dys};
  }

  template <typename At>
  SOYBEAN_PORTABLE void finish(const At& at, std::array<double, 2> sums) const {
    sums[0] *= statistics.of(at.operands, 2, at.column).scale;
    SOYBEAN_UNROLL
    for (int i = 0; i < 2; ++i) {
      at.operands.outputs[i][at.column] = static_cast<float>(sums[i]);
      if (statistics.from_moments) at.operands.outputs[2][2 * at.column + i] = static_cast<float>(sums[i]);
    }
  }
};

/// dy, x, weight, sums, moments -> dx
struct BatchNormGradientBody {
  static constexpr int kCoefficients = 4;

  Statistics statistics;
  /// One over the number of values in a whole channel.
  float share = 0;

  template <typename At>
  SOYBEAN_PORTABLE std::array<float, 4> coefficients(const At& at) const {
    const Statistics::OfChannel channel = statistics.of(at.operands, 4, at.column);
    const float* sums = at.operands.inputs[3] + 2 * at.column;
    return {channel.mean, at.operands.inputs[2][at.column] * channel.scale, share * sums[0] * channel.scale,
            share * sums[1]};
  }

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    return each([](float dy, float x, float mean, float gain, float slope,
                   float mean_dy) { return gain * (dy - mean_dy - (x - mean) * slope); },
                at.load(0), at.load(1), at.coefficients[0], at.coefficients[1], at.coefficients[2], at.coefficients[3]);
  }
};

/// dy, weight, var -> dx
struct FrozenBatchNormGradientBody {
  static constexpr int kCoefficients = 1;

  float eps = 0;

  template <typename At>
  SOYBEAN_PORTABLE std::array<float, 1> coefficients(const At& at) const {
    return {at.operands.inputs[1][at.column] / sqrtf(at.operands.inputs[2][at.column] + eps)};
  }

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    return each([](float dy, float gain) { return dy * gain; }, at.load(0), at.coefficients[0]);
  }
};

/// running, latest -> running
struct RunningValueBody {
  static constexpr bool kFloat32 = true;

  float kept = 0;
  float taken = 0;

  template <typename At>
  SOYBEAN_PORTABLE void operator()(const At& at) const {
    at.store(
        0, each([&](float running, float latest) { return kept * running + taken * latest; }, at.load(0), at.load(1)));
  }
};

SOYBEAN_COLUMN_SUMS(MomentSums);
SOYBEAN_COLUMN_SUMS(BatchNormSums);
SOYBEAN_ELEMENTWISE(BatchNormBody);
SOYBEAN_ELEMENTWISE(GatedNormBody<false>);
SOYBEAN_ELEMENTWISE(GatedNormBody<true>);
SOYBEAN_ELEMENTWISE(BatchNormGradientBody);
SOYBEAN_ELEMENTWISE(FrozenBatchNormGradientBody);
SOYBEAN_PARAMETER_BODY(RunningValueBody);

}  // namespace soybean
