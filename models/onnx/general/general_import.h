#pragma once

#include <string>

#include "models/model.h"
#include "models/onnx/onnx_file.h"

namespace soybean {

/// A file as a function of general ops, whose first output is its scores. The arguments are those of `import_onnx`.
/// Throws InputError, listing every node that is not supported.
ImportedModel import_general(const OnnxFile& file, const std::string& source, const Shape& input);

}  // namespace soybean
