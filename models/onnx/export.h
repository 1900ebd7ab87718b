#pragma once

#include "models/model.h"
#include "models/onnx/onnx_file.h"
#include "models/weights.h"

namespace soybean {

inline constexpr std::string_view kOnnxProducer = "SoyBean export";

/// The model for inference, at opset 17: from a batch of any size, preprocessed, to each class's score. Parameters keep
/// their names, a tied weight is stored once, and the classes' names go into the metadata.
OnnxFile export_onnx(const Model& model, const StartingWeights& weights);

}  // namespace soybean
