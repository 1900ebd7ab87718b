#pragma once

#include <cublas_v2.h>
#include <cuda_runtime_api.h>
#include <cudnn.h>

#include <memory>
#include <type_traits>

#include "engine/device/cuda/libraries.h"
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

/// Makes a handle with `create(&handle, arguments...)`, and gives it to `owner`.
template <typename Owner, typename Create, typename... Arguments>
void create_into(Owner& owner, const char* what, Create create, Arguments... arguments) {
  typename Owner::pointer handle = nullptr;
  check_status(create(&handle, arguments...), what);
  owner.reset(handle);
}

/// Memory on the current GPU, with undefined contents. Throws InputError, with what is free, if there is too little.
Memory allocate_on_gpu(int64_t bytes);

}  // namespace soybean

/// These call a function, of CUDA's runtime or of cuBLAS, cuBLASLt or cuDNN, and throw RunError if it fails.
#define SOYBEAN_CUDA(function, ...) ::soybean::check_status(function(__VA_ARGS__), #function)
#define SOYBEAN_LIBRARY(function, ...) ::soybean::check_status(SOYBEAN_LAZY(function)(__VA_ARGS__), #function)
