#pragma once

#include <cudnn_frontend.h>
#include <memory>

#include "ops/kernels/cudnn_graph.h"

namespace soybean {

/// A graph of cudnn-frontend's. Its inputs and outputs are the kernel's, in the order in which they are added.
class FrontendGraph final : public CudnnGraph {
 public:
  using Value = std::shared_ptr<cudnn_frontend::graph::Tensor_attributes>;

  /// `type` is the tile's.
  FrontendGraph(ElementType type, const CudnnTarget& target);

  cudnn_frontend::graph::Graph* operator->() const { return graph_.get(); }

  Value input(const Shape& dims, const Shape& strides, ElementType type);
  void output(const Value& value, const Shape& dims, const Shape& strides, ElementType type);

  Kernels kernels(CudaContext& context, size_t most) override;
  void compile_without_gpu(const std::string& properties) override;

 private:
  /// Lists the engines that the settings allow. `handle` is null where there is no GPU.
  void find_engines(cudnnHandle_t handle);

  std::shared_ptr<cudnn_frontend::graph::Graph> graph_;
  ElementType type_;
  CudnnTarget target_;
  int inputs_ = 0;
  int outputs_ = 0;
};

}  // namespace soybean
