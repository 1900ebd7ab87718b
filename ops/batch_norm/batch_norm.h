#pragma once

#include "engine/graph/tensor.h"

namespace soybean {

/// Each tensor has one value for each channel.
struct BatchNormTensors {
  Tensor weight;
  Tensor bias;
  Tensor running_mean;
  Tensor running_var;
};

/// y[n, c, ...] = (x - mean[c]) / sqrt(var[c] + eps) * weight[c] + bias[c]
///
/// The mean and the biased variance are those of the whole micro-batch, however it is split. Both come from one
/// pass and one transfer, as sums in double precision, so the variance stays accurate far from zero. Running values,
/// where there are any, are parameters that each micro-batch moves `momentum` of the way to the mean and the unbiased
/// variance.
Tensor batch_norm(Tensor x, const BatchNormTensors& tensors, double eps, double momentum);

/// As `batch_norm`, with the running values as the mean and the variance. It leaves them as they are.
Tensor frozen_batch_norm(Tensor x, const BatchNormTensors& tensors, double eps);

}  // namespace soybean
