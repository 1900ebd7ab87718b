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

/// PyTorch's Adam: AdamW's formulas with no decay of their own, after g += weight_decay * w.
struct Adam {
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
};

struct UpdateOptions {
  /// A replicated scalar that the gradient is multiplied by, unless it is a default tensor.
  Tensor factor = {};
  /// Multiplies the learning rate.
  double lr_scale = 1;
  /// Above 0, the state kAverageState is the new w at step 1, and ema * itself + (1 - ema) * w after.
  double ema = 0;
  /// From 0, the index among each step's fed UpdateSettings of those that replace the optimizer's numbers.
  int settings = -1;
};

inline constexpr const char* kAverageState = "ema";

/// Adds the update of `parameter` to its graph.
void update(const Sgd& sgd, Tensor parameter, Tensor gradient, const UpdateOptions& options);
void update(const AdamW& adamw, Tensor parameter, Tensor gradient, const UpdateOptions& options);
void update(const Adam& adam, Tensor parameter, Tensor gradient, const UpdateOptions& options);

}  // namespace soybean
