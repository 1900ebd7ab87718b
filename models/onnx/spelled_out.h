#pragma once

#include <optional>
#include <set>
#include <span>

#include "models/onnx/operators.h"

namespace soybean {

// Layers that exporters spell out in many nodes, through tensors that no layer of ours could hold.

/// The file with one node in place of the last of each LocalResponseNorm of PyTorch's, and the rule for that node.
OnnxFile gather_lrn_nodes(OnnxFile file);
OperatorRules gathered_lrn_operator();

struct SpelledPool {
  std::string input;
  /// Rows and columns.
  Shape size;
  /// The nodes that it stands for, without those that only make constants, and the last one's output.
  std::set<const OnnxNode*> nodes;
  std::string output;
};

/// The adaptive average pool that starts at the first of `nodes`, if one does. It is known by what it makes of a
/// random image, so the exporter's way of writing it hardly matters.
std::optional<SpelledPool> find_spelled_pool(const Translation& t, std::span<const OnnxNode* const> nodes);

}  // namespace soybean
