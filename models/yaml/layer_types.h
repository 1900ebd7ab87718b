#pragma once

#include <functional>
#include <string>
#include <vector>

#include "engine/core/fields.h"
#include "models/layer.h"

namespace soybean {

struct LayerType {
  std::string name;
  /// Beside those that every layer has.
  std::vector<std::string> keys;
  /// `init` is the model's.
  std::function<LayerOp(const Fields& fields, const std::string& init)> read;
  /// How many layers its `from` may name.
  Bounds inputs = {1, 1};
};

/// The model file's table of layers.
const std::vector<LayerType>& layer_types();

/// The values of `init`.
const std::vector<std::string>& init_names();

}  // namespace soybean
