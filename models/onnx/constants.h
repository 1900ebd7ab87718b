#pragma once

#include <map>
#include <memory>
#include <string>

#include "engine/core/host_tensor.h"
#include "models/onnx/fold.h"

namespace soybean {

/// A tensor of an ONNX file that does not depend on its inputs.
struct Folded {
  OnnxConstant tensor;
  /// What a parameter with these values is called.
  std::string name;
  /// Whether it is an initialiser, perhaps in another shape; and then the shape that it is stored in.
  bool is_initializer = false;
  Shape stored_shape = {};
  /// Null, or 1 for each element that was worked out from the batch size and 0 for the others.
  OnnxConstant from_batch = {};
  /// The initialiser that this is the transpose of. Exporters store a tied weight so, for the reader that transposes
  /// it.
  const Folded* transposes = nullptr;

  bool is_uniform() const;
};

/// A file's constants. They are the same for every graph that is built from it, so each is worked out once. The file
/// must outlive it. Its calls throw InputError, as the end of "<operator> with ...".
class FileConstants {
 public:
  /// A plain file (plain.h) has every node of constants worked out, and any of its initialisers may train.
  explicit FileConstants(const OnnxFile& file, bool is_plain = false);

  /// Null for any other name.
  const Folded* find(const std::string& name) const;

  /// Whether a node of constants is to be worked out now. One that slices, gathers or repeats a parameter is not.
  bool should_fold(const OnnxNode& node) const;
  void fold(const OnnxNode& node);

  /// For a Shape node, whose input has the batch in `batch_dim`, or nowhere if that is -1.
  void fold_shape(const OnnxNode& node, const Shape& shape, int batch_dim);

  /// Whether it looks like something that was learned, and not like a mask or a number that the exporter made.
  bool may_train(const Folded& constant) const;

  /// Whether it is several parameters that the exporter stored once, since they are still at their first value.
  bool is_merged(const Folded& constant) const;

  /// What it has for each of the file's `batch` samples, which follow `before` elements. Throws if they differ.
  const Folded& for_one_sample(const Folded& constant, int64_t before, int64_t batch, const Shape& shape);

  /// A matrix with its two dimensions swapped, under the same name.
  const Folded& swapped(const Folded& matrix);

  /// A constant that a rule has made. A name always has the same value.
  const Folded& derived(const std::string& name, OnnxTensor tensor);
  /// A constant as a parameter's value.
  std::shared_ptr<const HostTensor> values(const Folded& constant, const Shape& shape);

 private:
  OnnxConstant marks_after(const OnnxNode& node, const OnnxTensor& result) const;

  bool is_from_dynamo_;
  bool is_plain_;
  int64_t room_ = kFoldedElements;
  std::map<std::string, Folded> constants_;
  std::map<std::string, Folded> derived_;
  std::map<const Folded*, Folded> swapped_;
  std::map<std::string, int> readers_;
  std::map<std::pair<const Folded*, Shape>, Folded> single_samples_;
  std::map<std::pair<const OnnxTensor*, Shape>, std::shared_ptr<const HostTensor>> values_;
};

}  // namespace soybean
