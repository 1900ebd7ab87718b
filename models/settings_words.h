#pragma once

#include <map>
#include <string>

#include "models/model.h"

namespace soybean {

/// Values as YAML, by their paths in a model file. Defaults are written out.
using SettingWords = std::map<std::string, std::string>;

SettingWords recipe_in_words(const Recipe& recipe);
/// All that a resumed run may change.
SettingWords training_in_words(const Model& model);
/// What it takes, beside the layers, to use a model's weights: the input, its preprocessing and the kind of loss.
SettingWords use_in_words(const Model& model);

/// Weights and checkpoints have each of the last in their metadata, under this and its path.
inline constexpr const char* kSettingPrefix = "soybean.";

}  // namespace soybean
