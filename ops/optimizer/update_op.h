#pragma once

#include "engine/graph/op.h"

namespace soybean {

/// w, gradient, states -> w, states, where w is a parameter or an accumulator. It works element by element, so the op
/// that makes the gradient may run it on each part as that is done.
/// Its CPU kernels need no workspace, and several threads may run one at once.
class UpdateOp : public Op {};

}  // namespace soybean
