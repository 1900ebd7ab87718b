#pragma once

#include <string>
#include <vector>

#include "models/onnx/translation.h"

namespace soybean {

// What can be told of a file with one input and one output by looking at it as a whole.

/// The nodes that its output depends on, in order.
std::vector<const OnnxNode*> live_nodes(const OnnxFile& file);

struct OnnxInput {
  /// Of one of our samples: [c, h, w] or [features].
  Shape shape;
  bool channels_last = false;
  OnnxActivation view;
};

/// Throws InputError unless the input is a batch of images or vectors, whose size the file or `given` fixes.
OnnxInput find_input(const OnnxFile& file, const std::string& source, const Shape& given);

}  // namespace soybean
