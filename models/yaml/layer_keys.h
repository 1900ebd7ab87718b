#pragma once

#include <string>
#include <vector>

#include "engine/core/fields.h"
#include "models/layer.h"

namespace soybean {

/// Reads and checks one layer that follows `earlier`. `init` is the model's. Throws InputError.
Layer read_layer(const YamlNode& node, const std::vector<Layer>& earlier, const std::string& init);

/// `name` if it is there and plain text, and otherwise `fallback`.
std::string read_name(const Fields& fields, std::string fallback);

}  // namespace soybean
