#pragma once

#include "engine/graph/tensor.h"

namespace soybean {

/// `linear` for a weight that `ops::from_nf4` gave. It reads that op's input, and splits the sum only between blocks.
Tensor nf4_linear(Tensor x, Tensor w);

}  // namespace soybean
