#pragma once

#include "models/onnx/onnx_file.h"

namespace soybean {

/// Those of the node that are not `understood`, as "name=value". That has names with spaces between, where
/// "name=value" allows only that value, in every place of a list.
std::vector<std::string> unsupported_attributes(const OnnxNode& node, std::string_view understood);

/// The number that was typed before the file rounded it to a float: 0.9, and not 0.89999998.
double as_typed(double value);

inline double real_attribute(const OnnxNode& node, const char* key, float fallback) {
  return as_typed(node.get<float>(key).value_or(fallback));
}

}  // namespace soybean
