#pragma once

#include <array>

#include "ops/ops.h"

namespace soybean {

/// An operator of one input and no attributes that is an element-wise op of ours.
struct ElementwiseOperator {
  const char* onnx;
  /// The type of its layer.
  const char* type;
  Tensor (*function)(Tensor);
};

/// A row here serves both import and export.
inline constexpr std::array kElementwiseOperators = {
    ElementwiseOperator{"Relu", "relu", relu},
    ElementwiseOperator{"Sigmoid", "sigmoid", sigmoid},
    ElementwiseOperator{"Tanh", "tanh", tanh},
};

}  // namespace soybean
