#pragma once

#include "engine/graph/tensor.h"

namespace soybean {

// What may be done to gradients between the backward pass and the updates.

/// The sum of a parameter's gradients over the step's micro-batches so far. Nothing is sent for it: each device adds up
/// its own partial sums.
Tensor accumulate(Tensor parameter, Tensor gradient);

/// Adds a step's whole gradient to the state `grad`, which outlasts the step and lies as the optimizer's does, and
/// returns that. The step's fed UpdateSettings at `settings` weigh the two: `momentum` the state, and `gradient_scale`
/// the gradient.
Tensor collect(Tensor parameter, Tensor gradient, int settings);

/// The sum of the squares of a parameter's whole gradient. Only `clip_by_norm` may read it.
Tensor squared_norm(Tensor parameter, Tensor gradient);

struct Clipping {
  /// sqrt(sum of squares)
  Tensor norm;
  /// min(1, limit / (norm + 1e-6)), as in PyTorch's clip_grad_norm_.
  Tensor factor;
};

/// `squares` has the squared norm of each parameter's gradient. One number is sent for them all.
Clipping clip_by_norm(Tensors squares, double limit);

}  // namespace soybean
