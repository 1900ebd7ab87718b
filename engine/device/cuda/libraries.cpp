#include "engine/device/cuda/libraries.h"

#include <cudnn.h>
#include <dlfcn.h>
#include <nccl.h>

#include "engine/core/error.h"

namespace soybean {
namespace {

constexpr int kCudaMajor = CUDART_VERSION / 1000;
constexpr int kLeastCudnn = 90000;
constexpr int kLeastNccl = 22200;

struct Library {
  /// The start of its functions' names, and of its file's name after "lib".
  std::string_view prefix;
  int file_version;
  std::string needed;
  std::string package;

  std::string advice() const {
    return fmt::format(
        "Install {} or later, as with `pip install {}`, and add its lib folder to LD_LIBRARY_PATH; or use --devices "
        "cpu.",
        needed, package);
  }
};

/// A version code as text, as in "2.28.9".
std::string dotted(int64_t code) { return fmt::format("{}.{}.{}", code / 10000, code / 100 % 100, code % 100); }

Library library_of(std::string_view function) {
  if (function.starts_with("cudnn"))
    return {"cudnn", 9, "cuDNN " + dotted(kLeastCudnn), fmt::format("nvidia-cudnn-cu{}", kCudaMajor)};
  if (function.starts_with("nccl"))
    return {"nccl", 2, "NCCL " + dotted(kLeastNccl), fmt::format("nvidia-nccl-cu{}", kCudaMajor)};
  return {function.starts_with("cublasLt") ? "cublasLt" : "cublas", kCudaMajor, fmt::format("cuBLAS {}.0", kCudaMajor),
          kCudaMajor == 12 ? "nvidia-cublas-cu12" : fmt::format("nvidia-cublas=={}.*", kCudaMajor)};
}

int64_t nccl_version() {
  int code = 0;
  SOYBEAN_LAZY(ncclGetVersion)(&code);
  return code;
}

void require_version(const char* library, int64_t found, int64_t least) {
  library_with(library);
  if (found < least)
    throw InputError("lib{} is version {}, which is too old. {}", library, dotted(found), library_of(library).advice());
}

}  // namespace

int64_t cudnn_version() { return static_cast<int64_t>(SOYBEAN_LAZY(cudnnGetVersion)()); }

void* library_with(std::string_view function) {
  const Library library = library_of(function);
  std::string problem;
  void* handle = open_shared_library(fmt::format("lib{}.so.{}", library.prefix, library.file_version), problem);
  if (handle == nullptr)
    throw InputError("a library that GPUs need cannot be opened: {}. {}", problem, library.advice());
  return handle;
}

void* find_library_function(const char* name) { return dlsym(library_with(name), name); }

void throw_missing_function(const char* name) {
  throw InputError("lib{} has no function {}. {}", library_of(name).prefix, name, library_of(name).advice());
}

// cuDNN opens cuBLASLt for itself by name, and then gets the one that is open.
void require_cuda_libraries(bool with_nccl) {
  library_with("cublasLt");
  library_with("cublas");
  require_version("cudnn", cudnn_version(), kLeastCudnn);
  // cuDNN compiles its fused engines with NVRTC, which opens its builtins by name and does not search our run path.
  // Without them, only those engines are lost.
  std::string ignored;
  open_shared_library(fmt::format("libnvrtc-builtins.so.{}.{}", kCudaMajor, CUDART_VERSION % 1000 / 10), ignored);
  open_shared_library(fmt::format("libnvrtc.so.{}", kCudaMajor), ignored);
  if (with_nccl) require_version("nccl", nccl_version(), kLeastNccl);
}

std::string describe_cuda_libraries(bool installed) {
  const auto version = [&](int64_t built_with, int64_t (*find)()) -> std::string {
    try {
      return dotted(installed ? find() : built_with);
    } catch (const InputError&) {
      return "missing";
    }
  };
  const std::string cudnn = version(CUDNN_VERSION, cudnn_version);
  return fmt::format("CUDA {}.{}, cuDNN {}, NCCL {}", kCudaMajor, CUDART_VERSION % 1000 / 10,
                     cudnn.substr(0, cudnn.rfind('.')), version(NCCL_VERSION_CODE, nccl_version));
}

}  // namespace soybean
