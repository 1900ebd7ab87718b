#include "engine/device/cuda/cuda_calls.h"

#include "engine/core/error.h"
#include "engine/core/text.h"

namespace soybean {

void check_status(cudaError_t status, const char* call) {
  if (status != cudaSuccess)
    throw RunError("{} failed: {} ({})", call, cudaGetErrorString(status), cudaGetErrorName(status));
}

void check_status(cublasStatus_t status, const char* call) {
  if (status != CUBLAS_STATUS_SUCCESS)
    throw RunError("{} failed: {}", call, SOYBEAN_LAZY(cublasGetStatusString)(status));
}

void check_status(cudnnStatus_t status, const char* call) {
  if (status != CUDNN_STATUS_SUCCESS) throw RunError("{} failed: {}", call, SOYBEAN_LAZY(cudnnGetErrorString)(status));
}

Memory allocate_on_gpu(int64_t bytes) {
  void* memory = nullptr;
  const cudaError_t status = cudaMalloc(&memory, std::max(bytes, kAlignment));
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    size_t free = 0;
    size_t total = 0;
    SOYBEAN_CUDA(cudaMemGetInfo, &free, &total);
    throw InputError("cannot allocate {} on a GPU that has {} free. Lower --batch or add GPUs.", format_bytes(bytes),
                     format_bytes(static_cast<int64_t>(free)));
  }
  check_status(status, "cudaMalloc");
  return {static_cast<std::byte*>(memory), Destroyer<cudaFree>()};
}

}  // namespace soybean
