#pragma once

#include <functional>
#include <map>
#include <optional>

#include "engine/core/function_ref.h"
#include "engine/core/host_tensor.h"
#include "engine/graph/tensor.h"

namespace soybean {

/// One op in place of the general ones that lead from `leaves` to some value.
struct Match {
  Tensors leaves;
  /// Takes the leaves as they are in the new graph.
  std::function<Tensor(const Tensors&)> build;
  /// New shapes for leaves that are parameters with no other reader, by their places.
  std::map<size_t, Shape> reshaped = {};
};

/// The value of a parameter or an input that is a fixed part of the model, or null.
using FixedValues = std::function<const HostTensor*(Tensor)>;

/// For each tensor, the outputs that come first of the nodes that read it. A result is read by a default tensor.
using TensorReaders = std::vector<Tensors>;

// Each gives what it finds that ends in `root`.

/// GELU, in either form, and SiLU.
std::optional<Match> match_activation(Tensor root);

/// A layer or RMS norm, with any weight and bias that follow it.
std::optional<Match> match_norm(Tensor root);

/// Attention with any scales, with dropout, and with a mask that is causal or hides nothing.
std::optional<Match> match_attention(Tensor root, const FixedValues& fixed);

/// Rotary positions, from tables of the cosines and sines of each place's multiples of some frequencies, or
/// from tables that are fed for each token.
std::optional<Match> match_rotary(Tensor root, const FixedValues& fixed);

/// The cross-entropy of each token against the scores of a linear head, which then need not be held.
std::optional<Match> match_head(Tensor root, const TensorReaders& readers);

/// A multiple of a linear layer that widens, as LoRA has. The few inputs are multiplied in place of the many outputs.
std::optional<Match> match_scaled_linear(Tensor root, const TensorReaders& readers);

/// A linear layer whose outputs are cut into equal parts, such as queries, keys and values. With its weight in those
/// parts, each can be split alike.
std::optional<Match> match_parts(Tensor root, const TensorReaders& readers, FunctionRef<bool(Tensor)> may_reshape);

}  // namespace soybean
