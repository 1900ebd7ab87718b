#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "engine/graph/graph.h"
#include "models/builder.h"
#include "models/onnx/constants.h"

namespace soybean {

// A file's batch has a size of its own, and may lie in any dimension, or be merged with one. So the file is taken as a
// function of one sample, and each of our tensors has our samples in front of what the file has for one.

/// Where the file's batch lies in a shape: in `dim`, after a factor of `before`. With a batch of 1 it lies nowhere.
struct BatchAxis {
  int dim = -1;
  int64_t before = 1;
  bool operator==(const BatchAxis&) const = default;
};

/// What one of the file's names stands for.
struct Term {
  /// As the file has it.
  Shape shape;
  /// With its elements in that order, in any shape. A constant has none until it is read.
  Tensor tensor = {};
  const Folded* constant = nullptr;
  /// Whether it depends on the inputs.
  bool varies = false;
  BatchAxis batch = {};
  bool is_integer = false;
  /// Whether it depends on a parameter, or for a constant, is to be one.
  bool is_learned = false;
  /// For a constant: whether the file has transposed this matrix, and whether its size follows the classes.
  bool is_transposed = false;
  bool is_of_head = false;
  /// The dimensions along which an Expand has repeated it, counted from the end.
  std::set<int> repeated = {};
  /// Whether it is a softmax, or tells where one is NaN.
  bool is_of_softmax = false;
  /// Whether it is the output of a node whose weight an earlier node has too.
  bool follows_tie = false;
  /// For a parameter, what it is to its layer.
  std::string_view role = "bias";
  /// The layer of the node that gave it.
  std::string layer = "input";
};

/// How the operands of one node are lined up as our tensors.
struct Alignment {
  /// The operands, with one sample's part of any constant that had the batch.
  std::vector<Term> terms;
  size_t rank = 0;
  bool varies = false;
  BatchAxis batch = {};
  /// Whether our samples take the place of a first extent of 1, and do not come before it.
  bool replaces_first = false;
};

/// A draw of one number for each sample, as stochastic depth is exported: below `keep` it gives `scale`, and otherwise
/// 0.
struct SampleDraw {
  std::optional<double> keep = {};
  double scale = 1;
};

/// One graph that is being built from a file. Its calls throw InputError, as the end of "<operator> with ...".
class Reading {
 public:
  struct Context {
    int64_t opset = 0;
    /// The file's, and ours.
    int64_t file_batch = 1;
    int64_t samples = 1;
    /// The nodes of the head, and its new size if it has one.
    std::set<const OnnxNode*> head = {};
    std::optional<int64_t> classes = {};
    /// Whether the file leaves its batch free, so that all that follows it is worked out from a shape.
    bool is_batch_free = false;
    /// Whether the file has only a plain one's operators, and whether it is plain (plain.h).
    bool has_plain_operators = false;
    bool is_plain = false;
  };

  Reading(Builder& to, FileConstants& from, Context settings)
      : builder(to), constants(from), context(std::move(settings)) {}

  Builder& builder;
  FileConstants& constants;
  const Context context;
  std::map<std::string, Term> terms;
  std::map<std::string, SampleDraw> draws;

  /// What is added from now on is for this node, and belongs to a layer that is named after its weight or itself.
  void begin(const OnnxNode& node);
  const OnnxNode& node() const { return *node_; }
  const std::string& layer() const { return layer_; }
  /// Whether the current node has read a weight that an earlier one has too.
  bool is_tied() const { return is_tied_; }

  /// An input, which does not train if it is a constant.
  Term input(size_t i) const;
  /// One that does if it is a filter or a matrix, or if it looks like a parameter. For the head, `classes_dim` is
  /// resized.
  Term weight(size_t i, int classes_dim = 0) const;
  Term parameter(size_t i, std::string_view role = "bias") const;
  /// An input that is a batch norm's running statistic, which moves with `momentum`.
  Tensor statistic(size_t i, std::string_view role, double momentum);

  const OnnxTensor& constant(size_t i) const;
  /// An attribute in old opsets and input `i` in newer ones.
  Shape integers(const std::string& attribute, size_t i) const;
  std::optional<double> number(const std::string& attribute, size_t i) const;

  /// The shape that input `i` asks a Reshape to give x.
  Shape target_shape(const Term& x, size_t i) const;

  /// The shape of a term for one of the file's samples.
  Shape sample_shape(const Term& term) const;

  /// A term's elements in a shape of ours, as floating-point numbers.
  Tensor shaped(const Term& term, const Shape& shape);
  Tensor as_vector(const Term& term) { return shaped(term, {volume(term.shape)}); }

  /// `axes`, which count from the end, are those that the node works along. None of them may have the batch.
  Alignment align(std::vector<Term> operands, const std::vector<int>& axes = {});
  /// An operand with all of the aligned's dimensions, and one without the extents of 1 that broadcasting would supply.
  Tensor enter(const Alignment& aligned, size_t i);
  Tensor enter_broadcast(const Alignment& aligned, size_t i);
  Term leave(const Alignment& aligned, Tensor tensor) const;

  /// The same elements in another of the file's shapes. It adds no op.
  Term reshaped(Term term, const Shape& shape) const;

  /// An axis of a term, counted from the end.
  static int axis_of(const Term& term, int64_t axis);

 private:
  Term for_one_sample(Term term, int from_end, int64_t before);
  std::string name_layer();
  /// The name of a parameter that the current node reads, which is another's if they share it.
  std::string name_parameter(const Term& term, bool is_resized);
  /// With a `momentum`, it is a running statistic.
  Tensor declare(const Term& term, const Shape& shape, std::optional<double> momentum = {});

  const OnnxNode* node_ = nullptr;
  std::string layer_;
  bool is_tied_ = false;
  std::set<std::string> layers_ = {"input"};
  std::set<std::string> parameters_;
  /// The file's number of classes, once a head of another size has replaced its own.
  int64_t own_classes_ = 0;
  /// So that two readers of one term read one tensor, as a pattern needs.
  std::map<std::pair<int, Shape>, Tensor> views_;
};

struct OnnxRule {
  /// As `unsupported_attributes` takes them.
  const char* attributes;
  /// Adds the ops of the current node, and returns its first outputs.
  std::function<std::vector<Term>(Reading&)> read;
};

using OnnxRules = std::map<std::string, OnnxRule>;

/// For an operator with one output.
template <typename Read>
OnnxRule rule_of(const char* attributes, Read read) {
  return {attributes, [read = std::move(read)](Reading& reading) { return std::vector<Term>{read(reading)}; }};
}

/// Applies an op on x[n, c, ...] to the first input, whose own first dimension joins our samples.
Term on_channels(Reading& r, const std::function<Tensor(Tensor)>& op, bool has_parameters, size_t rank = 4);

OnnxRules elementwise_rules();
OnnxRules movement_rules();
OnnxRules image_rules();
OnnxRules row_rules();
OnnxRules gathered_lrn_rule();

}  // namespace soybean
