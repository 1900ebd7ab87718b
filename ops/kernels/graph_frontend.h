#pragma once

#include <cudnn_frontend.h>
#include <memory>

#include "engine/device/cuda/fast_path.h"

namespace soybean {

/// A graph of cudnn-frontend's whose inputs and outputs are a kernel's, in the order in which they are added. Its calls
/// throw RunError where that refuses.
class FrontendGraph {
 public:
  using Value = std::shared_ptr<cudnn_frontend::graph::Tensor_attributes>;

  /// `type` is the tile's.
  explicit FrontendGraph(ElementType type);

  cudnn_frontend::graph::Graph* operator->() const { return graph_.get(); }

  Value input(const Shape& dims, const Shape& strides, ElementType type);
  void output(const Value& value, const Shape& dims, const Shape& strides, ElementType type);

  /// Checks the graph, which needs no GPU.
  void validate() const;

  /// A kernel for each of the first `most` engines that cuDNN suggests and the settings allow. Call it once. `context`
  /// must outlive the kernels.
  Kernels kernels(CudaContext& context, size_t most) const;

 private:
  std::shared_ptr<cudnn_frontend::graph::Graph> graph_;
  ElementType type_;
  int inputs_ = 0;
  int outputs_ = 0;
};

}  // namespace soybean
