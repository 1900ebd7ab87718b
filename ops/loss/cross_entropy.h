#pragma once

#include "engine/graph/tensor.h"

namespace soybean {

/// A label may pass through a float32, which holds whole numbers exactly up to here.
inline constexpr int64_t kMaxClasses = int64_t{1} << 24;

/// loss = mean over the whole batch of log(sum over k of exp(x[n, k])) - x[n, label[n]]. Labels are int32.
///
/// It splits by batch or by class; by class, devices trade one number per sample and never the logits.
Tensor softmax_cross_entropy(Tensor x, Tensor labels);

/// The same against float32 `targets[n, k]`, such as smoothed, mixed or weighted labels, which need not sum to 1:
/// the mean over the batch of the sum over k of targets[n, k] * (log(sum over j of exp(x[n, j])) - x[n, k]).
Tensor soft_cross_entropy(Tensor x, Tensor targets);

}  // namespace soybean
