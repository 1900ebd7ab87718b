#pragma once

#include <functional>
#include <optional>

#include "engine/core/host_tensor.h"
#include "engine/graph/tensor.h"

namespace soybean {

/// One op in place of the general ones that lead from `leaves` to some value.
struct Match {
  Tensors leaves;
  /// Takes the leaves as they are in the new graph.
  std::function<Tensor(const Tensors&)> build;
};

/// The value of a parameter that is a fixed part of the model, or null.
using FixedValues = std::function<const HostTensor*(Tensor)>;

// Each gives what it finds that ends in `root`.

/// GELU, in either form, and SiLU.
std::optional<Match> match_activation(Tensor root);

/// A layer or RMS norm, with any weight and bias that follow it.
std::optional<Match> match_norm(Tensor root);

/// Attention with any scales, with dropout, and with a mask that is causal or hides nothing.
std::optional<Match> match_attention(Tensor root, const FixedValues& fixed);

}  // namespace soybean
