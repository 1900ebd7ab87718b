#pragma once

#include <optional>
#include <string>

#include "engine/graph/tensor.h"

namespace soybean::ops {

struct AttentionSettings {
  int64_t heads = 1;
  /// The heads of the keys and values, each shared by neighbouring heads of the queries; 0 for as many as `heads`.
  int64_t kv_heads = 0;
  /// Whether a query sees only the keys up to its own position.
  bool causal = false;
  /// The factor on the scores; by default, one over the square root of a head's width.
  std::optional<double> scale = {};
  /// The chance of dropping a weight. The masks are those that `dropout` would give a tensor [n, heads, t, s] under
  /// `key`.
  double dropout = 0;
  std::string key = {};
  /// If it is not 0, a query sees only the keys that are fewer than this many positions from its own.
  int64_t window = 0;
  /// If it is not 0, each score becomes cap * tanh(score / cap).
  double cap = 0;
};

/// o[n, t, (heads, d)] = softmax(scale * q kᵀ) v for each head, from q like it, and k and v of [n, s, (kv_heads, d)].
///
/// Keys whose int32 `mask[n, s]` is 0 are not seen, as for padding. With int32 `segments[n, s]`, a query sees only the
/// keys that have the same number as its own position, as for documents that are packed in one row; t must then equal
/// s. A query that sees no key gives zeros.
///
/// A `bias[n, heads, t, s]` is added to the scores; it goes with no cap, mask or segments. Each of the `sinks[heads]`
/// is one more score of its head, whose value is zero.
///
/// It splits by batch, by the heads of the keys or by query, and holds the scores of only a block of queries at a time.
Tensor attention(Tensor q, Tensor k, Tensor v, const AttentionSettings& settings, Tensor mask = {},
                 Tensor segments = {}, Tensor bias = {}, Tensor sinks = {});

}  // namespace soybean::ops
