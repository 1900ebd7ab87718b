#include "ops/activation/activation.h"

#include <algorithm>

#include "engine/core/error.h"
#include "ops/activation/activation_body.h"
#include "ops/activation/self_gate.h"
#include "ops/broadcast/broadcast.h"
#include "ops/kernels/clip.h"
#include "ops/kernels/unary.h"
#include "ops/scale/scale.h"

namespace soybean {
Tensor sigmoid(Tensor x) { return apply_unary(x, "sigmoid", Sigmoid()); }

Tensor self_gated(Tensor a, Tensor b) {
  for (const auto& [x, gate] : {std::pair(a, b), {b, a}}) {
    if (gate.graph().tensor(gate.id()).producer < 0) continue;
    const Node& node = gate.graph().producer(gate.id());
    // Saved plans know the op by this name.
    if (dynamic_cast<const UnaryOp<Sigmoid>*>(node.op.get()) != nullptr && node.inputs.front() == x.id())
      return apply_unary(x, "multiply", SelfGate());
  }
  return {};
}

Tensor tanh(Tensor x) { return apply_unary(x, "tanh", Tanh()); }

Tensor leaky_relu(Tensor x, double negative_slope) {
  if (!(negative_slope >= 0 && negative_slope <= 1))
    throw InputError("leaky_relu: the negative slope must be from 0 to 1, not {}", negative_slope);
  return apply_unary(x, "leaky_relu", LeakyRelu{static_cast<float>(negative_slope)});
}

Tensor clip(Tensor x, double least, double most) {
  if (!(least <= most)) throw InputError("clip: the least value, {}, is above the most, {}", least, most);
  return apply_op<Clip>({x}, "clip", static_cast<float>(least), static_cast<float>(most));
}

namespace ops {

Tensor gelu(Tensor x) { return apply_unary(x, "gelu", Gelu()); }

Tensor gelu_tanh(Tensor x) {
  // (1 + tanh(u)) / 2 is the logistic function of 2u.
  constexpr float kTwiceRoot = 1.5957691216F;
  return apply_unary(x, "gelu_tanh", SelfGate{kTwiceRoot, 0.044715F * kTwiceRoot});
}

Tensor silu(Tensor x) { return apply_unary(x, "silu", SelfGate()); }

// This and PReLU have their corners in a clip, which `verify` knows how to follow.
Tensor hard_swish(Tensor x) { return times(x, clip(plus(scale(x, 1.0 / 6), number_like(x, 0.5)), 0, 1)); }

Tensor prelu(Tensor x, Tensor slope) {
  const Tensor above = clip(x, 0, INFINITY);
  return plus(above, times(minus(x, above), slope));
}

Tensor elu(Tensor x, double alpha) {
  if (!(alpha > 0)) throw InputError("elu: alpha must be above 0, not {}", alpha);
  return apply_unary(x, "elu", Elu{static_cast<float>(alpha)});
}

Tensor exp(Tensor x) { return apply_unary(x, "exp", Elementary{Elementary::Kind::Exp}); }
Tensor log(Tensor x) { return apply_unary(x, "log", Elementary{Elementary::Kind::Log}); }
Tensor expm1(Tensor x) { return apply_unary(x, "expm1", Elementary{Elementary::Kind::Expm1}); }
Tensor log1p(Tensor x) { return apply_unary(x, "log1p", Elementary{Elementary::Kind::Log1p}); }
Tensor softplus(Tensor x) { return apply_unary(x, "softplus", Elementary{Elementary::Kind::Softplus}); }
Tensor sqrt(Tensor x) { return apply_unary(x, "sqrt", Elementary{Elementary::Kind::Sqrt}); }
Tensor erf(Tensor x) { return apply_unary(x, "erf", Elementary{Elementary::Kind::Erf}); }
Tensor abs(Tensor x) { return apply_unary(x, "abs", Elementary{Elementary::Kind::Abs}); }
Tensor sin(Tensor x) { return apply_unary(x, "sin", Elementary{Elementary::Kind::Sin}); }
Tensor cos(Tensor x) { return apply_unary(x, "cos", Elementary{Elementary::Kind::Cos}); }

}  // namespace ops
}  // namespace soybean
