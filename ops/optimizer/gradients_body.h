#pragma once

#include <cmath>

#include "ops/kernels/per_channel_body.h"

namespace soybean {

/// sum, g -> sum
struct AccumulateBody {
  bool is_first = false;

  void prepare(const KernelArgs& args) { is_first = args.first_sample == 0; }
  SOYBEAN_PORTABLE void operator()(int64_t i, const Operands& t) const {
    const float earlier = t.inputs[0][i];
    t.outputs[0][i] = (is_first ? 0 : earlier) + t.inputs[1][i];
  }
};

struct SquareTerm {
  SOYBEAN_PORTABLE float operator()(Element e, const Operands& t) const {
    return t.inputs[0][e.at] * t.inputs[0][e.at];
  }
};

/// `count` scalars -> their sum
struct ScalarSumBody {
  int count = 0;

  SOYBEAN_PORTABLE void operator()(int64_t /*i*/, const Operands& t) const {
    float sum = 0;
    for (int i = 0; i < count; ++i) sum += t.inputs[i][0];
    t.outputs[0][0] = sum;
  }
};

/// squares -> norm, factor
struct ClipFactorBody {
  float limit = 0;

  SOYBEAN_PORTABLE void operator()(int64_t /*i*/, const Operands& t) const {
    const float norm = sqrtf(t.inputs[0][0]);
    const float factor = limit / (norm + 1e-6F);
    t.outputs[0][0] = norm;
    // Written so that NaN stays NaN.
    t.outputs[1][0] = factor > 1 ? 1 : factor;
  }
};

SOYBEAN_LAUNCHABLE(AccumulateBody);
SOYBEAN_LAUNCHABLE(ChannelSumBody<SquareTerm>);
SOYBEAN_LAUNCHABLE(ScalarSumBody);
SOYBEAN_LAUNCHABLE(ClipFactorBody);

}  // namespace soybean
