#include "ops/scale/scale.h"

#include "ops/kernels/unary.h"
#include "ops/scale/scale_body.h"

namespace soybean {

Tensor scale(Tensor x, double factor) { return apply_unary(x, "scale", Scaling{static_cast<float>(factor)}); }

}  // namespace soybean
