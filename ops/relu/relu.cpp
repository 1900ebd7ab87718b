#include "ops/relu/relu.h"

#include "engine/graph/graph.h"
#include "ops/kernels/clip.h"

namespace soybean {

Tensor relu(Tensor x) { return apply_op<Clip>({x}, "relu", 0.0F, INFINITY); }

}  // namespace soybean
