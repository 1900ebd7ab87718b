#pragma once

#include <cublas_v2.h>
#include <cuda_runtime_api.h>
#include <cudnn.h>

#include <memory>
#include <type_traits>

#include "engine/device/device.h"

namespace soybean {

/// Each throws RunError, naming `call`, unless the status is success.
void check_status(cudaError_t status, const char* call);
void check_status(cublasStatus_t status, const char* call);
void check_status(cudnnStatus_t status, const char* call);

template <auto Destroy>
struct Destroyer {
  template <typename Handle>
  void operator()(Handle handle) const {
    Destroy(handle);
  }
};

/// Owns a handle of a CUDA library.
template <typename Handle, auto Destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<Destroy>>;

/// Memory on the current GPU, with undefined contents. Throws InputError, with what is free, if there is too little.
Memory allocate_on_gpu(int64_t bytes);

}  // namespace soybean

/// Calls a function of CUDA, cuBLAS or cuDNN, and throws RunError if it fails.
#define SOYBEAN_CUDA(function, ...) ::soybean::check_status(function(__VA_ARGS__), #function)
