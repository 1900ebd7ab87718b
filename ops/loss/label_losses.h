#pragma once

#include <cstdint>

#include "engine/graph/tensor.h"

namespace soybean::ops {

/// The label that counts for nothing, as in PyTorch.
inline constexpr int32_t kIgnoredLabel = -100;

/// The cross-entropy of each int32 label against the scores of x along `dim`, or 0 where the label is ignored. The
/// labels and the result have the shape of x without that dimension. Builder::loss takes their mean.
Tensor label_losses(Tensor x, Tensor labels, int dim = -1);

/// The same for the scores x[..., c] · w[v, c], as of a language model's head. It makes those a few thousand words at
/// a time, and again for the gradient, unless all of them together are no larger than the weight.
Tensor head_losses(Tensor x, Tensor w, Tensor labels);

}  // namespace soybean::ops
