#pragma once

#include <string>
#include <vector>

#include "models/network.h"
#include "models/onnx/onnx_file.h"

namespace soybean {

/// The ways in which training a file's `parameters` looks as if it will differ from training what was exported.
std::vector<std::string> find_warnings(const OnnxFile& file, const std::vector<Parameter>& parameters, bool is_plain);

}  // namespace soybean
