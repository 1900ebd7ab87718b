#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "models/classifier.h"
#include "models/layers.h"
#include "models/onnx/onnx_file.h"

namespace soybean {

/// Stands for the batch size in the file's shape arithmetic. It is a prime that no real extent is likely to equal.
inline constexpr int64_t kSomeBatch = 65'521;

/// A tensor of the file that depends on its input, as a view of one of our layers' outputs. Transposing it, or adding
/// and dropping extents of 1, changes only the view. That is why a channels-last file costs nothing.
struct OnnxActivation {
  /// -1 for the model's input.
  int layer = -1;
  /// Of one sample, as the file has it.
  Shape shape;
  /// For each of those dimensions, the layer's; or -1 for an extent of 1 that the layer lacks.
  std::vector<int> order;
  /// Whether a parameter lies between it and the input.
  bool is_learned = false;
  /// Whether it is a softmax of the layer's output, which the loss will take instead.
  bool is_final = false;
  /// If the file repeats it to fill a larger shape, that of a sample. Only a product, which broadcasts, may read it.
  Shape expanded = {};

  Shape full_shape() const {
    Shape full = {kSomeBatch};
    full.insert(full.end(), shape.begin(), shape.end());
    return full;
  }
};

/// A tensor of the file that does not.
struct NamedConstant {
  OnnxConstant tensor;
  /// That of the initialiser that it is a form of, if it is one.
  std::string name;
  /// Whether it is an initialiser as it was stored, or only rearranged. Nothing else can be a bias or scale that
  /// trains.
  bool is_initializer = false;
  /// Whether it was worked out from the batch size, which only a shape may be.
  bool has_batch = false;
};

/// The layers made of an ONNX file so far, and what each of the file's names stands for. Its calls throw InputError
/// with what is not supported, as the end of "<operator> with ...".
class Translation {
 public:
  /// `model` has its input and nothing else.
  Translation(std::string source, const OnnxFile& file, ImportedModel model);

  const OnnxFile& file() const { return file_; }
  ImportedModel& model() { return model_; }
  std::map<std::string, OnnxActivation> activations;
  std::map<std::string, NamedConstant> constants;

  /// The layers added from now on are for this node.
  void begin(const OnnxNode& node) { node_ = &node; }
  const OnnxNode& node() const { return *node_; }
  /// The node's inputs.
  bool is_constant(size_t i) const { return node_->has_input(i) && constants.contains(node_->inputs[i]); }
  const OnnxActivation& activation(size_t i, bool may_be_expanded = false) const;
  const NamedConstant& constant(size_t i, bool may_have_batch = false) const;
  /// An attribute in old opsets and input `i` in newer ones.
  Shape integers(const std::string& attribute, size_t i) const;
  std::optional<double> number(const std::string& attribute, size_t i) const;
  /// Input `i` as a shape that starts with the batch.
  Shape whole_shape(size_t i) const;

  using Roles = std::vector<std::pair<std::string, NamedConstant>>;
  /// Adds a layer with the parameters `by_role`. Returns its output as it is.
  OnnxActivation add(LayerOp op, const std::vector<OnnxActivation>& inputs, const Roles& by_role = {});
  /// The same for a layer that leaves its first input's dimensions where they are, seen as that input is.
  OnnxActivation add_alike(LayerOp op, const std::vector<OnnxActivation>& inputs, const Roles& by_role = {});

  const Shape& stored_shape(const OnnxActivation& x) const {
    return x.layer < 0 ? model_.input : shapes_.outputs()[x.layer];
  }
  /// Views of layers that hold x just as the file has it, and its elements in the file's order as a vector.
  OnnxActivation as_stored(const OnnxActivation& x);
  OnnxActivation as_vector(const OnnxActivation& x);
  OnnxActivation as_image(const OnnxActivation& x);
  OnnxActivation reshape(const OnnxActivation& x, const Shape& shape);

 private:
  OnnxActivation plain_view(int layer, bool is_learned) const;
  OnnxActivation transposed_to(const OnnxActivation& x, std::vector<int> order);
  std::string name_layer(const std::string& wanted);
  /// Whether an earlier layer has this very initialiser as a parameter.
  bool is_taken(const NamedConstant& constant) const;
  /// Whether a vector that `layer` reads again is shared with its earlier reader, and not just equal to that one's.
  bool shares_vectors(const Layer& layer) const;
  /// Names a layer's parameters and takes their values. Returns whether any trains.
  bool take_parameters(Layer& layer, const Roles& by_role);
  /// Holds the values of the parameters from `first` on against the shapes that their layer wants.
  void settle_shapes(size_t first);
  std::string name_parameter(const NamedConstant& constant, const std::string& layer, const std::string& role);

  std::string source_;
  const OnnxFile& file_;
  const OnnxNode* node_ = nullptr;
  ImportedModel model_;
  ShapeInference shapes_;
  std::set<std::string> layer_names_;
};

}  // namespace soybean
