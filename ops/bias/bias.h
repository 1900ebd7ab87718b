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

/// x[n, c, ...] times a factor for each channel, [c], or for each channel of each image, [n, c, 1, 1].
Tensor multiply_channels(Tensor x, Tensor factor);

}  // namespace ops
}  // namespace soybean
