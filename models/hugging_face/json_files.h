#pragma once

#include <filesystem>
#include <string>

#include <nlohmann/json.hpp>

#include "engine/core/yaml.h"

namespace soybean {

// The JSON files of a Hugging Face folder, whose values are read as a model file's are.

using ConfigJson = nlohmann::ordered_json;

inline constexpr const char* kProcessorConfig = "preprocessor_config.json";

/// Throws InputError for anything but an object.
ConfigJson read_json_map(const std::filesystem::path& path);
YamlNode as_yaml(const ConfigJson& value, const std::string& origin);
ConfigJson as_config_json(const YamlNode& node);
std::string config_text(const ConfigJson& config);

}  // namespace soybean
