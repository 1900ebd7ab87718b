#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "models/onnx/onnx_file.h"

namespace soybean {

/// What folding may make, beyond a few copies of the initialisers.
inline constexpr int64_t kFoldedElements = int64_t{1} << 24;

/// A node whose inputs are all constants. An optional one that is left out is null.
struct FoldArgs {
  const OnnxNode& node;
  std::vector<OnnxConstant> inputs;
  /// The most elements that the result may have.
  int64_t room = 0;

  /// These throw InputError for an input that is missing or of the wrong kind.
  const OnnxTensor& input(size_t i) const;
  /// An attribute in old opsets and input `i` in newer ones; empty if there is neither.
  Shape integers(const std::string& attribute, size_t i) const;
  /// Throws InputError unless a result of this shape fits.
  void require_room(const Shape& shape) const;
};

struct FoldRule {
  /// As `unsupported_attributes` takes them.
  const char* attributes;
  std::function<OnnxTensor(const FoldArgs&)> fold;
};

/// The operators that can be worked out ahead, by name.
const std::map<std::string, FoldRule>& fold_rules();

OnnxTensor transposed(const OnnxTensor& tensor, const Shape& order);

}  // namespace soybean
