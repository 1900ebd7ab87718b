#pragma once

#include <filesystem>
#include <string>

#include "models/model.h"
#include "models/onnx/onnx_file.h"

namespace soybean {

inline constexpr int64_t kFirstOpset = 9;

/// The metadata in which our exports keep their `data:` section.
inline constexpr const char* kOnnxDataKey = "soybean.data";

/// Whether a file has ONNX's extension, or starts as one does.
bool looks_like_onnx(const std::filesystem::path& path);

/// The file's graph as layers, with its weights. `source` names it in messages. Throws InputError, listing every node
/// that is not supported.
ImportedModel import_onnx(const OnnxFile& file, const std::string& source);

}  // namespace soybean
