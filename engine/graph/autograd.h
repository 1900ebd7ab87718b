#pragma once

#include "engine/core/function_ref.h"
#include "engine/graph/graph.h"

namespace soybean {

/// Adds the ops that compute the gradient of `output` with respect to each of `leaves`, by reverse mode, and none
/// that those do not need. `seed` is the gradient of `output`: by default, ones.
///
/// `on_gradient(leaf, gradient)` is called as soon as a gradient is complete and nothing more reads its leaf, so an
/// update added there runs at the earliest moment. The gradients of a tensor that feeds several ops are summed:
/// a parameter's in its own group.
void backward(Tensor output, const Tensors& leaves, FunctionRef<void(Tensor, Tensor)> on_gradient, Tensor seed = {});

}  // namespace soybean
