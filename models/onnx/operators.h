#pragma once

#include <functional>
#include <map>
#include <string>

#include "models/onnx/attributes.h"
#include "models/onnx/translation.h"

namespace soybean {

struct OperatorRule {
  /// As `unsupported_attributes` takes them.
  const char* attributes;
  /// Adds the layers for the current node, and returns its first output.
  std::function<OnnxActivation(Translation&)> translate;
};

using OperatorRules = std::map<std::string, OperatorRule>;

// The operators that can act on activations, by name.

/// Those that become a layer of the same kind.
OperatorRules layer_operators();
/// Those of two or more inputs, of which some may be constants.
OperatorRules arithmetic_operators();
/// Those that average, sum or take the largest along dimensions.
OperatorRules reduce_operators();
/// Those that move dimensions about.
OperatorRules shape_operators();

}  // namespace soybean
