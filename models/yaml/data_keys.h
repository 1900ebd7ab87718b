#pragma once

#include "data/preprocessing.h"
#include "engine/core/yaml.h"

namespace soybean {

/// A model file's `data`, which may be null, for samples of shape `input`. Throws InputError.
Preprocessing read_preprocessing(const YamlNode* node, const Shape& input);

}  // namespace soybean
