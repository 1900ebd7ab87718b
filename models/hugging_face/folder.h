#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "engine/core/fields.h"
#include "models/model.h"

namespace soybean {

// Hugging Face folders, and the model files that have a `config` like theirs. Each call throws InputError for a fault
// in those.

inline constexpr const char* kHuggingFaceConfig = "config.json";

/// The model file that names only this folder, with the recipe of transformers' Trainer and the folder's preprocessing.
YamlNode settings_of_folder(const std::filesystem::path& folder);

/// Sets the model's input and architecture from `hugging_face`, `config` and the keys that go with those.
void read_transformer(const Fields& top, Model& model);

}  // namespace soybean
