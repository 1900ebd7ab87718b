#pragma once

#include <map>
#include <span>

#include "models/onnx/reading.h"

namespace soybean {

// A *plain* file is an ordinary convolutional network or MLP: one batch of images or vectors in, one score for each
// class out, and only such nodes between as a model file's layers could stand for. The same rules read it as any other
// file, but its parameters follow a model file's conventions (docs/onnx.md, "What trains"). Stored weights rely on
// those, so which files are plain must never change.

/// Whether these nodes of a file have only the operators that a plain one may have, beside those of constants.
bool has_plain_operators(const OnnxFile& file, std::span<const OnnxNode* const> nodes);

/// The softmax whose values are the file's output, if only views follow it. Null otherwise.
const OnnxNode* final_softmax(const OnnxFile& file, std::span<const OnnxNode* const> nodes);

/// Follows the reading of a file, and tells whether it is plain.
class PlainCheck {
 public:
  /// `softmax` is the file's final one.
  explicit PlainCheck(const OnnxNode* softmax) : softmax_(softmax) {}

  /// Takes the node that has just been read, and its first output.
  void see(const Reading& r, const Term& output) { is_plain_ = is_plain_ && (!output.varies || fits(r, output)); }
  bool is_plain(const Term& scores) const;

 private:
  bool fits(const Reading& r, const Term& output);
  bool fits_product(const Reading& r);

  const OnnxNode* softmax_;
  bool is_plain_ = true;
  /// For each matrix so far, whether its outputs come first.
  std::map<std::string, bool> outputs_first_;
};

}  // namespace soybean
