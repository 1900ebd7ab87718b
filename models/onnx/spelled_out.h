#pragma once

#include <map>
#include <optional>
#include <set>
#include <span>

#include "models/onnx/reading.h"

namespace soybean {

// Ops that exporters spell out in many nodes, through tensors that mix the batch with other dimensions.

inline constexpr const char* kGatheredLrn = "PyTorch's LocalResponseNorm";

/// The file with a node of that operator in place of the last of each LocalResponseNorm's.
OnnxFile gather_lrn_nodes(OnnxFile file);

struct SpelledPool {
  std::string input;
  /// Rows and columns.
  Shape size;
  /// The nodes that it stands for, without those that only make constants, and the last one's output.
  std::set<const OnnxNode*> nodes;
  std::string output;

  bool operator==(const SpelledPool&) const = default;
};

/// Knows an adaptive average pool by what it makes of random images, so the way of writing it hardly matters.
class PoolFinder {
 public:
  /// The pool that starts at the first of `nodes`, if one does.
  std::optional<SpelledPool> find(const Reading& r, std::span<const OnnxNode* const> nodes);

 private:
  /// The elements that may still be worked out for the file.
  int64_t room_ = int64_t{1} << 25;
  /// The first node of each pool so far, by its output.
  std::map<std::string, const OnnxNode*> starts_;
};

}  // namespace soybean
