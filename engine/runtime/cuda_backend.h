#pragma once

#include <memory>
#include <string>
#include <vector>

#include "engine/device/cuda/cuda_settings.h"
#include "engine/runtime/backend.h"

namespace soybean {

/// The most workspace that a GPU's libraries are offered for one kernel. Nor do they get over half of what its arenas
/// leave.
inline constexpr int64_t kMostWorkspaceBytes = int64_t{2} << 30U;

struct Gpu {
  std::string name;
  int64_t memory_bytes = 0;
  /// The compute capability, as in "9.0".
  std::string capability;
  /// Identifies the GPU in every process, whatever its number there.
  std::string uuid;
};

struct GpuSurvey {
  /// The versions of the CUDA libraries; empty in a build without them.
  std::string libraries;
  std::vector<Gpu> gpus;
  /// Why there are no GPUs, if there are none.
  std::string problem;
  /// The driver's name and version, if there are GPUs.
  std::string driver = {};
};

/// Works without a driver. The versions are those of the build, unless there is a GPU and it `opens_libraries`.
GpuSurvey survey_gpus(bool opens_libraries = false);

/// The bytes of a present GPU that no one has taken, in this process or another.
int64_t free_gpu_memory(int gpu);

/// This rank's share of the GPUs that it sees: ranks of a machine that see the same ones divide them equally. All
/// ranks call it at once. Throws InputError if there are fewer GPUs than such ranks.
std::vector<int> share_gpus(const std::vector<Gpu>& gpus, Job& job);

/// One worker for each entry of `gpus`, on each rank of `job`. They are linked by NCCL, or by device copies if a lone
/// rank lists a GPU twice. Throws InputError if a GPU is not there.
std::unique_ptr<Backend> make_cuda_backend(const std::vector<int>& gpus, const CudaSettings& settings,
                                           const std::shared_ptr<Job>& job = std::make_shared<Job>());

}  // namespace soybean
