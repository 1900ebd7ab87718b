#pragma once

#include "engine/graph/tensor.h"

namespace soybean::ops {

/// For each sample and head, a state S[keys, values] starts at zero. At each position,
///
///     S = exp(decay) * S
///     S += k uᵀ       where u = beta * (v - Sᵀ k), which is the gated delta rule; or without `beta` u = v, as in Mamba
///     2 o = Sᵀ q
///
/// with q and k of [n, t, (heads, keys)], v and o of [n, t, (heads, values)], and `decay` and `beta` of [n, t, heads].
/// With int32 `segments[n, t]`, S starts afresh wherever the number changes.
///
/// It works in chunks of positions, and splits by sample or head. It gives o, and the states after each chunk as
/// [n, heads, chunks, (keys, values)], through which no gradient may pass.
Tensors scan(Tensor q, Tensor k, Tensor v, Tensor decay, Tensor beta = {}, Tensor segments = {});

/// y[t] = factors[t] * y[t - 1] + x[t] along `dim`, from zero. Without `factors`, which are like x, it is a running
/// sum.
Tensor recurrence(Tensor x, int dim, Tensor factors = {});

}  // namespace soybean::ops
