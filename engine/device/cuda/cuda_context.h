#pragma once

#include <map>
#include <vector>

#include "engine/device/cuda/cuda_calls.h"
#include "engine/device/cuda/cuda_settings.h"

namespace soybean {

/// What one worker's GPU kernels share: the libraries' handles, bound to its compute stream, and its settings.
class CudaContext {
 public:
  CudaContext(Stream& compute, const CudaSettings& settings, int64_t workspace_limit);

  cublasHandle_t cublas() const { return cublas_.get(); }
  cudnnHandle_t cudnn() const { return cudnn_.get(); }
  Stream& stream() const { return stream_; }
  const CudaSettings& settings() const { return settings_; }
  /// The most that a kernel should let a library use to go faster.
  int64_t workspace_limit() const { return workspace_limit_; }

  /// Choices made by timing, under keys of the kernels' own making, so that equal tiles are timed once.
  std::map<std::vector<int64_t>, std::vector<int64_t>>& tuned() { return tuned_; }

 private:
  Stream& stream_;
  CudaSettings settings_;
  int64_t workspace_limit_;
  Memory cublas_workspace_;
  Owned<cublasHandle_t, cublasDestroy> cublas_;
  Owned<cudnnHandle_t, cudnnDestroy> cudnn_;
  std::map<std::vector<int64_t>, std::vector<int64_t>> tuned_;
};

/// Makes `gpu` the calling thread's current one, and opens a device on it.
std::unique_ptr<Device> make_cuda_device(int gpu, const CudaSettings& settings, int64_t workspace_limit);

}  // namespace soybean
