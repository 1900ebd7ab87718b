#pragma once

#include <map>
#include <string>

#include "models/model.h"

namespace soybean {

inline constexpr int kModelFormatVersion = 1;

/// The text of each file in configs/models, by name.
const std::map<std::string, std::string>& built_in_models();

/// And of each in configs/recipes.
const std::map<std::string, std::string>& built_in_recipes();

/// Replaces each key of the model's `train` and `data` that a built-in recipe, or a file of those two maps, has.
void apply_recipe(YamlNode& file, const std::string& name_or_path);

/// `override_yaml`, where an optimizer, schedule or loss that is a bare word has keys too.
void override_setting(YamlNode& file, const std::string& path, const std::string& value, const std::string& origin);

/// The settings of a built-in model, a YAML file or an ONNX file, to be overridden and then read. Throws InputError.
YamlNode open_model_file(const std::string& name_or_path);

/// Checks every key and value. Throws InputError with the file and line.
/// `imported` is the ONNX file that it names, if that has been read already.
Model read_model(YamlNode file, std::shared_ptr<const ImportedModel> imported = {});

/// The same model with `classes` outputs from its last layer that has a size.
Model with_classes(const Model& model, int64_t classes);

}  // namespace soybean
