#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/graph/signature.h"

namespace soybean {

struct Index {
  std::string name;
  int64_t extent = 0;
  /// Whether it is marked whole, or is an inner factor of a compound index.
  bool whole = false;
  /// For a window, the index that slides it; otherwise -1.
  int over = -1;
  Window window;
  IndexRole role = IndexRole::None;

  bool splittable() const { return !whole && over < 0; }
  bool operator==(const Index&) const = default;
};

/// How one dimension of an operand follows the one index that can split it.
struct DimAccess {
  int index = 0;
  int64_t extent = 0;
  /// Elements per step of the index: the product of a compound index's inner factors.
  int64_t scale = 1;
  std::optional<Window> window;

  /// What a tile holds of this dimension, given its range of the index.
  Range range(Range of_index) const {
    return window ? window->inputs_of(of_index, extent) : Range{of_index.begin * scale, of_index.end * scale};
  }

  bool operator==(const DimAccess&) const = default;
};

/// How an op reads or writes one operand.
struct Access {
  std::vector<DimAccess> dims;
  StorageOrder order = StorageOrder::RowMajor;
  ElementType type = ElementType::Float32;

  Shape shape() const;
  /// The box of a tile that has `ranges[i]` of each index i.
  Box box(std::span<const Range> ranges) const;
  /// The dimension that splitting `index` splits, or -1 where the operand lacks the index.
  int dim_of(int index) const;
  bool has_window() const;

  bool operator==(const Access&) const = default;
};

/// All that a signature needs to know of a tensor.
struct TensorType {
  Shape shape;
  ElementType element = ElementType::Float32;
  /// How a value is stored. Another tensor is given to each reader in the order that it asks for, or else in this.
  StorageOrder order = StorageOrder::RowMajor;
  /// The roles of the first dimensions; the rest have none.
  std::vector<IndexRole> roles = {};
  /// For a frozen parameter whose values have only 16 bits, their type. Ops see it as float32 all the same, and some
  /// can read it as it is (Signature::as_stored).
  std::optional<ElementType> stored = {};

  /// Whether its first dimension is the batch.
  bool is_batched() const { return !roles.empty() && roles.front() == IndexRole::Batch; }
};

/// A signature applied to inputs of known types.
struct Binding {
  std::vector<Access> inputs;
  std::vector<Access> outputs;
  /// The indices that the op iterates over; a window counts as the index that slides it.
  std::vector<int> indices;
  /// The element type of the operands that have no type of their own.
  ElementType type = ElementType::Float32;
  /// As Tile::stored.
  std::optional<ElementType> stored = {};
};

/// The indices that the ops of one group share.
class IndexSpace {
 public:
  /// Learns the extents and marks of `signature`'s indices, and holds the inputs against those already known.
  /// Throws InputError where the shapes or element types do not fit. Operands with no type of their own get `type`.
  Binding bind(const Signature& signature, const std::vector<TensorType>& inputs,
               ElementType type = ElementType::Float32);
  /// The type of an output to which `bind` gave `access`.
  TensorType type_of(const Access& access) const;

  int size() const { return static_cast<int>(indices_.size()); }
  const Index& operator[](int index) const { return indices_[index]; }
  /// The number of the index with that name, or -1 if there is none.
  int find(std::string_view name) const;
  std::vector<int> splittable() const;
  /// Whether no index can be split, as for an op on scalars. Every device then does all of the work.
  bool is_replicated() const;

  bool operator==(const IndexSpace&) const = default;

 private:
  int declare(const std::string& name);
  /// Whether `dim` can have `extent` elements, given what is known.
  bool learn(const Signature::Dim& dim, int64_t extent);
  void learn_shapes(const Signature& signature, const std::vector<TensorType>& inputs);
  void learn_roles(const Signature& signature, const Binding& binding, const std::vector<TensorType>& inputs);
  void learn_window(const Signature::WindowMark& mark);
  Access access(const std::vector<Signature::Dim>& dims);

  std::vector<Index> indices_;
};

}  // namespace soybean
