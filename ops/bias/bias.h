#pragma once

#include "engine/graph/tensor.h"

namespace soybean {

/// y[n, c, ...] = x[n, c, ...] + b[c]. It is an op of its own so that it adds to a whole sum, never to each partial
/// sum.
Tensor add_bias(Tensor x, Tensor b);

/// db[c] = the sum of dy[n, c, ...] over all but c: a bias's gradient.
Tensor channel_sums(Tensor dy);

namespace ops {

/// y[..., c] = x[..., c] + b[c], which a product can take over as it does `add_bias`.
Tensor add_last_bias(Tensor x, Tensor b);

}  // namespace ops
}  // namespace soybean
