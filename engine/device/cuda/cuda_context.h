#pragma once

#include <cublasLt.h>
#include <map>
#include <mutex>
#include <set>
#include <span>
#include <string>

#include "engine/device/cuda/cuda_calls.h"
#include "engine/device/cuda/cuda_settings.h"

namespace soybean {

/// What the workers of one run have logged, for lines that would repeat. Any thread may use it.
class Notices {
 public:
  /// Whether this is the first time that it is asked about `subject`.
  bool is_news(const std::string& subject) {
    const std::lock_guard lock(mutex_);
    return told_.insert(subject).second;
  }

 private:
  std::mutex mutex_;
  std::set<std::string> told_;
};

/// The kernel that a tile's trials chose (fast_path.h).
struct ProvenKernel {
  std::shared_ptr<Kernel> kernel;
  /// Why it is the plain one; empty if it is not.
  std::string why_plain;

  /// The kernel, for one of the instructions that share it.
  std::unique_ptr<Kernel> share() const {
    return make_kernel([shared = kernel](const KernelArgs& args) { shared->run(args); }, kernel->workspace_bytes());
  }
};

/// What one worker's GPU kernels share: the libraries' handles, bound to its compute stream, and its settings.
class CudaContext {
 public:
  CudaContext(Stream& compute, const CudaSettings& settings, int64_t workspace_limit, std::shared_ptr<Notices> notices);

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

  /// Kernels under a description of all that they do, so that equal tiles are tried once, and compiled once.
  std::map<std::string, ProvenKernel>& proven() { return proven_; }
  std::map<std::string, std::shared_ptr<Kernel>>& compiled() { return compiled_; }
  Notices& notices() const { return *notices_; }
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
  std::map<std::string, ProvenKernel> proven_;
  std::map<std::string, std::shared_ptr<Kernel>> compiled_;
  std::shared_ptr<Notices> notices_;
  std::set<std::string> barred_;
};

/// Makes `gpu` the calling thread's current one, and opens a device on it.
std::unique_ptr<Device> make_cuda_device(int gpu, const CudaSettings& settings, int64_t workspace_limit,
                                         std::shared_ptr<Notices> notices);

}  // namespace soybean
