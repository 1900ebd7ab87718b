#pragma once

#include <functional>
#include <string>
#include <vector>

#include "engine/graph/graph.h"
#include "ops/kernels/sliding.h"

namespace soybean {

/// What a general op computes, in the terms that the rewrites (models/rewrite) find patterns by.
struct Form {
  enum class Kind {
    Other,
    Add,
    Subtract,
    Multiply,
    Divide,
    /// A product with a number.
    Scale,
    Where,
    Sum,
    Permute,
    Reshape,
    MatMul,
    Softmax,
    Dropout,
    Linear,
    /// The values of an NF4 matrix, whose block is the `number`.
    Nf4,
    /// A slice of consecutive indices.
    Slice,
    Unbind,
    /// The reverse of Unbind.
    Stack,
    Concat,
    /// The first of the two ops of `label_losses`.
    LabelScores
  };

  Kind kind = Kind::Other;
  /// The formula of an element-wise op of one or two inputs.
  std::function<double(double, double)> value = {};
  /// The dimensions that a sum or a softmax is over, or a permutation's order. For a linear op, the dimension of its
  /// weight that is summed over. For the others, the dimension that is cut or joined.
  std::vector<int> dims = {};
  /// A sum's weight, a dropout's probability, or the first index of a slice.
  double number = 0;
  std::string key = {};
  /// The numbers that its function was given, in their order, for writing the op to a file.
  std::vector<double> settings = {};
  Windows windows = {};
};

/// A second base class for an op that has a Form.
class FormedOp {
 public:
  virtual ~FormedOp() = default;
  virtual Form form() const = 0;
};

/// The form of the op that computes x. It is Other if no op does, or that op has no form.
inline Form form_of(Tensor x) {
  if (x.graph().tensor(x.id()).producer < 0) return {};
  const auto* op = dynamic_cast<const FormedOp*>(x.graph().producer(x.id()).op.get());
  return op != nullptr ? op->form() : Form();
}

/// Input `i` of the op that computes x.
inline Tensor input_of(Tensor x, size_t i = 0) { return {x.graph(), x.graph().producer(x.id()).inputs.at(i)}; }

}  // namespace soybean
