#pragma once

#include <cmath>

#include "ops/kernels/per_channel_body.h"

namespace soybean {

/// x, mean
struct SquaredDeviationTerm {
  SOYBEAN_PORTABLE float operator()(Element e, const Operands& t) const {
    const float deviation = t.inputs[0][e.at] - t.inputs[1][e.channel];
    return deviation * deviation;
  }
};

/// x, mean, var, weight, bias -> y
struct BatchNormTerm {
  float eps = 0;
  /// 0 with a ReLU after it, and otherwise minus infinity.
  float floor = 0;

  SOYBEAN_PORTABLE float operator()(Element e, const Operands& t) const {
    const float gain = t.inputs[3][e.channel] / sqrtf(t.inputs[2][e.channel] + eps);
    const float y = (t.inputs[0][e.at] - t.inputs[1][e.channel]) * gain + t.inputs[4][e.channel];
    return y < floor ? floor : y;
  }
};

/// dy, x, mean, var -> a share of the weight's gradient
struct BatchNormWeightTerm {
  float eps = 0;

  SOYBEAN_PORTABLE float operator()(Element e, const Operands& t) const {
    return t.inputs[0][e.at] * (t.inputs[1][e.at] - t.inputs[2][e.channel]) / sqrtf(t.inputs[3][e.channel] + eps);
  }
};

/// dy, x, mean, var, weight, dweight, dbias -> dx
struct BatchNormGradientTerm {
  float eps = 0;
  /// One over the number of values that each mean is of.
  float share = 0;

  SOYBEAN_PORTABLE float operator()(Element e, const Operands& t) const {
    const float scale = 1 / sqrtf(t.inputs[3][e.channel] + eps);
    const float normal = (t.inputs[1][e.at] - t.inputs[2][e.channel]) * scale;
    return t.inputs[4][e.channel] * scale *
           (t.inputs[0][e.at] - share * (t.inputs[6][e.channel] + normal * t.inputs[5][e.channel]));
  }
};

/// dy, var, weight -> dx
struct FrozenBatchNormGradientTerm {
  float eps = 0;

  SOYBEAN_PORTABLE float operator()(Element e, const Operands& t) const {
    return t.inputs[0][e.at] * t.inputs[2][e.channel] / sqrtf(t.inputs[1][e.channel] + eps);
  }
};

/// running, latest -> running
struct RunningValueBody {
  float kept = 0;
  float taken = 0;

  SOYBEAN_PORTABLE void operator()(int64_t i, const Operands& t) const {
    t.outputs[0][i] = kept * t.inputs[0][i] + taken * t.inputs[1][i];
  }
};

SOYBEAN_LAUNCHABLE(ChannelSumBody<SquaredDeviationTerm>);
SOYBEAN_LAUNCHABLE(ChannelSumBody<BatchNormWeightTerm>);
SOYBEAN_LAUNCHABLE(PerChannelBody<BatchNormTerm>);
SOYBEAN_LAUNCHABLE(PerChannelBody<BatchNormGradientTerm>);
SOYBEAN_LAUNCHABLE(PerChannelBody<FrozenBatchNormGradientTerm>);
SOYBEAN_LAUNCHABLE(RunningValueBody);

}  // namespace soybean
