#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "models/onnx/onnx_file.h"

namespace soybean {

// What can be told of a file, and of its first input and output, by looking at it as a whole.

/// The nodes that its output depends on, in order.
std::vector<const OnnxNode*> live_nodes(const OnnxFile& file);

struct OnnxInput {
  /// The shape of one of our samples: [c, h, w] or [features].
  Shape shape;
  /// The shape of one as the file takes it, and whether that is [h, w, c].
  Shape own_shape;
  bool channels_last = false;
};

/// Throws InputError unless the input is a batch of images or vectors, whose size the file or `given` fixes.
OnnxInput find_input(const OnnxFile& file, const std::string& source, const Shape& given);

/// `list` has names with spaces between.
bool is_operator_in(const std::string& op, std::string_view list);

/// `wanted`, or else the first of wanted_2, wanted_3 and so on that is not taken.
std::string first_free(const std::string& wanted, const std::set<std::string>& taken);

/// PyTorch's default exporter, known by its names for nodes.
inline bool is_from_dynamo(const OnnxFile& file) {
  return !file.nodes.empty() && file.nodes.back().name.starts_with("node_");
}

/// Whether an initialiser's name is from a state dict. The default exporter names its own freely, but without dots.
inline bool is_users_name(const std::string& name, bool from_dynamo) {
  return from_dynamo ? name.find('.') != std::string::npos
                     : name.find_first_of(":/") == std::string::npos &&
                           name.find_first_not_of("0123456789") != std::string::npos;
}

}  // namespace soybean
