#pragma once

#include "engine/core/yaml.h"
#include "models/model.h"

namespace soybean {

/// An optimizer, schedule or loss as a map: a bare word stands for {type: word}.
YamlNode typed_map(const YamlNode* node);

/// Gives `model` all the settings of a model file's `train`, which may be null. Throws InputError.
void read_training(const YamlNode* node, Model& model);

}  // namespace soybean
