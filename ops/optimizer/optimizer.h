#pragma once

#include "engine/graph/tensor.h"

namespace soybean {

/// PyTorch's SGD, with the learning rate of the step:
///
///     g += weight_decay * w
///     m = g at step 1, and momentum * m + (1 - dampening) * g after
///     w -= lr * (g + momentum * m if nesterov, else m)
struct Sgd {
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
};

/// PyTorch's AdamW, with the learning rate of the step t:
///
///     m = beta1 * m + (1 - beta1) * g
///     v = beta2 * v + (1 - beta2) * g²
///     w = (1 - lr * weight_decay) * w - lr * m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + eps)
struct AdamW {
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0.01;
};

/// Adds the update of `parameter` to its graph.
void update(const Sgd& sgd, Tensor parameter, Tensor gradient);
void update(const AdamW& adamw, Tensor parameter, Tensor gradient);
/// The same with the gradient times `factor`, a replicated scalar, if that is not a default tensor.
void update(const Sgd& sgd, Tensor parameter, Tensor gradient, Tensor factor);
void update(const AdamW& adamw, Tensor parameter, Tensor gradient, Tensor factor);

}  // namespace soybean
