#pragma once

#include <filesystem>
#include <string>

#include "models/model.h"
#include "models/onnx/onnx_file.h"

namespace soybean {

inline constexpr int64_t kFirstOpset = 7;

/// The metadata in which our exports keep their `data:` section.
inline constexpr const char* kOnnxDataKey = "soybean.data";
/// And the type of their loss, unless that is cross-entropy.
inline constexpr const char* kOnnxLossKey = "soybean.loss";

/// Whether a file has ONNX's extension, or starts as one does.
bool looks_like_onnx(const std::filesystem::path& path);

/// The file's graph, with its weights, as a function whose result is the first output. `source` names it
/// in messages. Throws InputError, listing every node that is not supported. `input`, if given, is one of our samples,
/// and fixes the sizes that the file leaves free.
ImportedModel import_onnx(const OnnxFile& file, const std::string& source, const Shape& input = {});

}  // namespace soybean
