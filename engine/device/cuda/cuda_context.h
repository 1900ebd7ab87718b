#pragma once

#include <cublasLt.h>
#include <map>
#include <set>
#include <span>
#include <string>

#include "engine/device/cuda/cuda_calls.h"
#include "engine/device/cuda/cuda_settings.h"

namespace soybean {

/// What one worker's GPU kernels share: the libraries' handles, bound to its compute stream, and its settings.
class CudaContext {
 public:
  CudaContext(Stream& compute, const CudaSettings& settings, int64_t workspace_limit);

  cublasHandle_t cublas() const { return cublas_.get(); }
  /// A cuBLAS handle holds one of cuBLASLt's, and may be used as it.
  cublasLtHandle_t cublas_lt() const { return reinterpret_cast<cublasLtHandle_t>(cublas_.get()); }
  /// cuBLAS's workspace, which is only for calls on the compute stream.
  std::span<std::byte> cublas_workspace() const { return {cublas_workspace_.get(), cublas_workspace_bytes_}; }
  /// The compute capability without its dot, as in 90 for Hopper.
  int compute_capability() const { return compute_capability_; }
  cudnnHandle_t cudnn() const { return cudnn_.get(); }
  Stream& stream() const { return stream_; }
  const CudaSettings& settings() const { return settings_; }
  /// The most workspace that a kernel should let a library use to go faster.
  int64_t workspace_limit() const { return workspace_limit_; }

  /// Kernels that were chosen by timing, under a description of all that they do, so that equal tiles are timed once.
  std::map<std::string, std::shared_ptr<Kernel>>& tuned() { return tuned_; }
  /// Whether this is the first time that it is asked about `subject`: for log lines that would repeat.
  bool is_news(const std::string& subject) { return told_.insert(subject).second; }
  /// Fast paths, each with a type and a chain, that are not worth building for any other tile.
  std::set<std::string>& barred() { return barred_; }

 private:
  Stream& stream_;
  CudaSettings settings_;
  int64_t workspace_limit_;
  int compute_capability_;
  size_t cublas_workspace_bytes_;
  Memory cublas_workspace_;
  Owned<cublasHandle_t, SOYBEAN_LAZY(cublasDestroy)> cublas_;
  Owned<cudnnHandle_t, SOYBEAN_LAZY(cudnnDestroy)> cudnn_;
  std::map<std::string, std::shared_ptr<Kernel>> tuned_;
  std::set<std::string> told_;
  std::set<std::string> barred_;
};

/// Makes `gpu` the calling thread's current one, and opens a device on it.
std::unique_ptr<Device> make_cuda_device(int gpu, const CudaSettings& settings, int64_t workspace_limit);

}  // namespace soybean
