#pragma once

#include <cmath>
#include <cstdint>

#include "engine/graph/tensor.h"

namespace soybean::ops {

struct ExpertsSettings {
  enum class Activation : uint8_t { SelfGate, Gelu, Relu, SquaredRelu };
  /// Where the first product has the values that the activation's are multiplied by: nowhere, in its second half, or
  /// in every second place.
  enum class Pairs : uint8_t { None, Halves, Interleaved };

  /// The hidden units of one expert.
  int64_t hidden = 1;
  Pairs pairs = Pairs::Halves;
  Activation activation = Activation::SelfGate;
  /// A self gate is g * sigmoid(a * g + b * g³).
  float a = 1;
  float b = 0;
  /// A unit is activation(min(g, limit)) * (clip(u, -limit, limit) + shift), for its pair g and u.
  float limit = INFINITY;
  float shift = 0;
  /// Whether the matrices lie by their inputs, and not by their outputs as a linear layer's does.
  bool transposed = false;
  /// For weights in NF4, the elements in a block of each. Their last dimensions then count words.
  int64_t up_block = 0;
  int64_t down_block = 0;
};

/// What LoRA adds to one of the experts' two products: x · inner[e, rank, inputs]ᵀ · outer[e, rank, outputs]. For the
/// first product, `outputs` are the two dimensions `parts, width`.
struct ExpertsAdapter {
  Tensor inner;
  Tensor outer;
};

/// y[..., c] = the sum over j of gates[..., j] * expert(chosen[..., j])(x[..., c]), where an expert is two products
/// with an activation between them. No token is dropped, and the work follows the tokens, whatever the number of
/// experts.
///
///     up[e, parts, width, c], down[e, c, hidden]      or transposed: up[e, c, parts, width], down[e, hidden, c]
///
/// `parts` is 2 for halves and otherwise 1, and `width` is `hidden`, or twice that if the pairs are interleaved. Any
/// `bias[e, parts, width]` is added to the first product. `chosen` is int32, and one that is no expert's adds nothing.
///
/// It splits by token, or else by expert or hidden unit, which leave partial sums.
Tensor experts(Tensor x, Tensor chosen, Tensor gates, Tensor up, Tensor down, const ExpertsSettings& settings,
               Tensor bias = {}, const ExpertsAdapter& on_up = {}, const ExpertsAdapter& on_down = {});

}  // namespace soybean::ops
