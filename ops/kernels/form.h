#pragma once

#include <functional>
#include <string>
#include <vector>

#include "engine/graph/graph.h"

namespace soybean {

/// What a general op computes, in the terms that the rewrites (models/rewrite) find patterns by.
struct Form {
  enum class Kind {
    Other,
    Add,
    Multiply,
    /// By a number.
    Scale,
    Where,
    Sum,
    Permute,
    Reshape,
    MatMul,
    Softmax,
    Dropout,
    Linear,
    /// Of consecutive places.
    Slice,
    Unbind,
    Concat,
    /// The first of the two ops of `label_losses`.
    LabelScores
  };

  Kind kind = Kind::Other;
  /// For an element-wise op of one or two inputs.
  std::function<double(double, double)> value = {};
  /// Those that are summed or that a softmax is over, or a permutation's order. For the others: the dimension of a
  /// linear op's weight that is summed over, and the one that is cut or joined.
  std::vector<int> dims = {};
  /// A sum's weight, a dropout's probability, or the first place of a slice.
  double number = 0;
  std::string key = {};
};

/// A second base class for an op that has one.
class FormedOp {
 public:
  virtual ~FormedOp() = default;
  virtual Form form() const = 0;
};

/// That of the op that computes x. It is Other if there is none, or that has none.
inline Form form_of(Tensor x) {
  if (x.graph().tensor(x.id()).producer < 0) return {};
  const auto* op = dynamic_cast<const FormedOp*>(x.graph().producer(x.id()).op.get());
  return op != nullptr ? op->form() : Form();
}

/// Input `i` of the op that computes x.
inline Tensor input_of(Tensor x, size_t i = 0) { return {x.graph(), x.graph().producer(x.id()).inputs.at(i)}; }

}  // namespace soybean
