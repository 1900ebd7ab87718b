#pragma once

#include <vector>

#include "engine/core/element_type.h"
#include "engine/core/shape.h"

namespace soybean {

class Graph;

/// What a dimension stands for. Baselines and reports go by it, and ops pass it on from their inputs.
enum class IndexRole : uint8_t { None, Batch, Sequence, Head, Channel };

/// Names a value in a Graph, which must outlive it and not move. A default Tensor names none.
class Tensor {
 public:
  Tensor() = default;
  Tensor(Graph& graph, int id) : graph_(&graph), id_(id) {}

  explicit operator bool() const { return graph_ != nullptr; }
  Graph& graph() const { return *graph_; }
  int id() const { return id_; }
  Shape shape() const;
  ElementType type() const;

 private:
  Graph* graph_ = nullptr;
  int id_ = -1;
};

using Tensors = std::vector<Tensor>;

}  // namespace soybean
