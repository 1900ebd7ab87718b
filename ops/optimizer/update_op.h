#pragma once

#include "engine/graph/op.h"

namespace soybean {

/// w, gradient, states -> w, states, where w is a parameter or an accumulator. It works element by element, so the op
/// that makes the gradient may run it on each part as that is done.
class UpdateOp : public Op {};

}  // namespace soybean
