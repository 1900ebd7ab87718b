#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/graph/graph.h"

namespace soybean {

// Signatures for ops that take tensors of any rank.

using IndexNames = std::vector<std::string>;

/// The index of a dimension that has one element, however many the other operands have there.
inline constexpr const char* kUnitIndex = "one";

/// One operand of a signature.
struct Indexed {
  std::string name;
  IndexNames dims;
  StorageOrder order = StorageOrder::RowMajor;
  /// The operand's element type. Without one, it has the tile's.
  std::optional<ElementType> type = {};

  Indexed named(std::string other) const { return {std::move(other), dims, order, type}; }
  Indexed typed(std::optional<ElementType> other) const { return {name, dims, order, other}; }

  /// The dimension that has this index, or -1.
  int find(const std::string& index) const;
};

/// A signature with each operand's order and type, marked `any_float`.
Signature signature_of(const std::vector<Indexed>& inputs, const std::vector<Indexed>& outputs);

/// The combinations of all indices that a signature has on these inputs. An op that knows its FLOPs divides them by
/// this.
double points_of(const Signature& signature, const Tensors& inputs);

/// n, dim_1, dim_2 and so on.
IndexNames plain_indices(size_t rank);

/// The plain indices of x, but with `last` for its last dimension. Throws InputError for a scalar.
IndexNames ending_in(const std::string& last, Tensor x);

IndexNames joined(IndexNames first, const IndexNames& second);

/// x with plain indices, in the order that it is stored in.
Indexed indexed(std::string name, Tensor x);

/// A dimension of x that may count from the end, as one from 0. Throws InputError, naming `op`, if there is none such.
int checked_dim(std::string_view op, Tensor x, int dim);

/// A tile as it is stored, seen from one of its dimensions.
struct AroundDim {
  int64_t outer = 1;
  Range range;
  int64_t inner = 1;

  AroundDim(const Box& box, int dim) : range(box[dim]), inner(box.dim_strides()[dim]) {
    outer = box.volume() / (range.size() * inner);
  }
};

}  // namespace soybean
