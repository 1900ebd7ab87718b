#include "engine/core/error.h"
#include "engine/runtime/cuda_backend.h"

namespace soybean {

/// What the build lacked, and what to do about it. CMake writes this function.
const char* why_no_cuda();

GpuSurvey survey_gpus(bool /*opens_libraries*/) {
  return {"", {}, fmt::format("this build has no CUDA back end: when it was compiled, {}", why_no_cuda())};
}

int64_t free_gpu_memory(int /*gpu*/) { return 0; }

std::unique_ptr<Backend> make_cuda_backend(const std::vector<int>& /*gpus*/, const CudaSettings& /*settings*/,
                                           const std::shared_ptr<Job>& /*job*/) {
  throw InputError("there is no GPU: {}", survey_gpus().problem);
}

}  // namespace soybean
