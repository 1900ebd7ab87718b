#pragma once

#include "engine/device/cuda/fast_path.h"
#include "ops/conv/conv_tile.h"

namespace soybean {

class FrontendGraph;

/// A convolution and the steps that follow it, as a graph of cudnn-frontend's; only in a build with its headers. The
/// padding may differ at the two ends, so x is never copied.
class ConvGraph {
 public:
  /// Throws RunError if cudnn-frontend refuses the description. It needs no GPU.
  ConvGraph(const ConvTile& conv, const Chain& chain);

  /// A kernel for each of the first few engines that cuDNN suggests and the settings allow. Throws if there is none.
  /// Call it once. `context` must outlive the kernels.
  Kernels kernels(CudaContext& context);

 private:
  std::shared_ptr<FrontendGraph> graph_;
  bool is_fused_;
};

}  // namespace soybean
