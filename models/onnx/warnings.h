#pragma once

#include "models/model.h"
#include "models/onnx/onnx_file.h"

namespace soybean {

/// The ways in which training `model`, read from `file`, looks as if it will differ from training what was exported.
std::vector<std::string> find_warnings(const OnnxFile& file, const ImportedModel& model,
                                       const std::set<std::string>& saved);

}  // namespace soybean
