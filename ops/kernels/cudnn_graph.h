#pragma once

#include <string>

#include "engine/device/cuda/fast_path.h"

namespace soybean {

/// What cuDNN's engines are chosen for.
struct CudnnTarget {
  /// Without its dot, as in 90 for Hopper.
  int compute_capability = 0;
  CudaSettings settings;
  int64_t workspace_limit = 0;
  int64_t library_version = cudnn_version();

  static CudnnTarget of(const CudaContext& context) {
    return {context.compute_capability(), context.settings(), context.workspace_limit()};
  }
};

/// Work that is described to cudnn-frontend, whose inputs and outputs are a kernel's. Call one of its functions, once.
/// Each throws RunError, with cuDNN's reason, if there is no engine that the target's settings allow.
class CudnnGraph {
 public:
  virtual ~CudnnGraph() = default;

  /// A kernel for each of the first `most` engines that cuDNN suggests. `context` must outlive them.
  virtual Kernels kernels(CudaContext& context, size_t most) = 0;

  /// Has cuDNN choose and compile an engine for a GPU that is not there, and which `properties` describes in cuDNN's
  /// JSON. The driver may be the toolkit's stub.
  virtual void compile_without_gpu(const std::string& properties) = 0;
};

}  // namespace soybean
