#pragma once

#include "engine/graph/tensor.h"

namespace soybean {

inline constexpr double kLeakyReluSlope = 0.01;

/// y = 1 / (1 + exp(-x))
Tensor sigmoid(Tensor x);

/// y = tanh(x)
Tensor tanh(Tensor x);

/// y = max(x, negative_slope * x), with a slope from 0 to 1.
Tensor leaky_relu(Tensor x, double negative_slope = kLeakyReluSlope);

/// y = min(max(x, least), most). As in PyTorch's ReLU6, no gradient passes where y is at a bound.
Tensor clip(Tensor x, double least, double most);

namespace ops {

/// y = x * P(N(0, 1) < x), and its approximation with tanh, as GPT-2 has it.
Tensor gelu(Tensor x);
Tensor gelu_tanh(Tensor x);

/// y = x * sigmoid(x)
Tensor silu(Tensor x);

/// y = x * clip(x / 6 + 1 / 2, 0, 1)
Tensor hard_swish(Tensor x);

/// y = x where that is above 0, and otherwise alpha * (exp(x) - 1). Alpha is above 0.
Tensor elu(Tensor x, double alpha = 1);

/// y = x where that is above 0, and otherwise slope * x, with the slopes broadcast as in NumPy.
Tensor prelu(Tensor x, Tensor slope);

Tensor exp(Tensor x);
Tensor log(Tensor x);
/// exp(x) - 1, log(1 + x) and log(1 + exp(x)), each of which keeps the digits of a small result.
Tensor expm1(Tensor x);
Tensor log1p(Tensor x);
Tensor softplus(Tensor x);
Tensor sqrt(Tensor x);
Tensor erf(Tensor x);
Tensor abs(Tensor x);
Tensor sin(Tensor x);
Tensor cos(Tensor x);

}  // namespace ops
}  // namespace soybean
