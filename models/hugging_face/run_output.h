#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "models/model.h"

namespace soybean {

/// Writes all that transformers needs beside the weights: the config, with these names for the classes, and any files
/// of the tokenizer and the image processor.
void write_hugging_face_files(const Model& model, const std::vector<std::string>& classes,
                              const std::filesystem::path& folder, ElementType type = ElementType::Float32);

/// Removes those that an earlier run left, unless `model` is read from them.
void remove_hugging_face_files(const Model& model, const std::filesystem::path& folder);

}  // namespace soybean
