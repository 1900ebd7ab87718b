#include "engine/runtime/cuda_backend.h"

#include <fstream>
#include <map>
#include <optional>

#include "engine/comm/local_network.h"
#include "engine/comm/nccl_network.h"
#include "engine/core/error.h"
#include "engine/core/parallel.h"
#include "engine/core/text.h"
#include "engine/device/cuda/cuda_context.h"
#include "engine/device/host.h"

namespace soybean {
namespace {

std::string cuda_version(int code) { return fmt::format("{}.{}", code / 1000, code % 1000 / 10); }

std::string why_no_gpu(cudaError_t status) {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (status == cudaSuccess || status == cudaErrorNoDevice)
    return "the driver sees none; check nvidia-smi and CUDA_VISIBLE_DEVICES";
  if (status != cudaErrorInsufficientDriver) return cudaGetErrorString(status);
  if (driver == 0) return "no NVIDIA driver is installed";
  return fmt::format("the NVIDIA driver supports CUDA {}, and this build needs {}; update the driver",
                     cuda_version(driver), cuda_version(CUDART_VERSION));
}

/// CUDA tells only which of its own versions the driver supports. The kernel's module tells the driver's.
std::string describe_driver() {
  int supported = 0;
  SOYBEAN_CUDA(cudaDriverGetVersion, &supported);
  std::string module;
  std::getline(std::ifstream("/proc/driver/nvidia/version"), module);
  return fmt::format("for CUDA {}{}{}", cuda_version(supported), module.empty() ? "" : ", ", module);
}

/// Makes a GPU the calling thread's current one for a while. The thread may be PyTorch's too, whose new tensors go to
/// the current GPU.
class VisitedGpu {
 public:
  explicit VisitedGpu(int gpu) {
    SOYBEAN_CUDA(cudaGetDevice, &before_);
    SOYBEAN_CUDA(cudaSetDevice, gpu);
  }
  VisitedGpu(const VisitedGpu&) = delete;
  VisitedGpu& operator=(const VisitedGpu&) = delete;
  ~VisitedGpu() { cudaSetDevice(before_); }

 private:
  int before_ = 0;
};

/// Only NCCL reaches other ranks, and it refuses two workers on one GPU.
void require_own_gpus(const std::vector<int>& gpus, const GpuSurvey& survey, Job& job) {
  for (const int gpu : gpus) {
    const std::vector<std::string> taken = job.all_gather(survey.gpus[gpu].uuid, "comparing GPUs");
    for (int64_t rank = job.neighbours().begin; rank < job.neighbours().end; ++rank) {
      const auto uses = [&](int own) { return survey.gpus[own].uuid == taken[rank]; };
      const auto users = std::count_if(gpus.begin(), gpus.end(), uses);
      if (users <= (rank == job.rank() ? 1 : 0)) continue;
      throw InputError(
          "two workers would share GPU {}, which ranks cannot do. With --devices cuda, each takes its own.",
          *std::find_if(gpus.begin(), gpus.end(), uses));
    }
  }
}

class CudaBackend final : public Backend {
 public:
  CudaBackend(std::vector<int> gpus, const CudaSettings& settings, std::string model, std::shared_ptr<Job> job)
      : job_(std::move(job)), gpus_(std::move(gpus)), settings_(settings), model_(std::move(model)) {
    for (const int gpu : gpus_) ++sharers_[gpu];
    // NCCL refuses two ranks on one GPU, and a lone worker has no need of it.
    const bool uses_nccl = sharers_.size() == gpus_.size() && workers() > 1;
    require_cuda_libraries(uses_nccl);
    if (uses_nccl) {
      nccl_.emplace(workers(), settings.timeout_seconds, *job_);
    } else {
      enable_peer_access();
      local_.emplace(workers());
    }
  }

  Job& job() const override { return *job_; }
  int workers() const override { return static_cast<int>(gpus_.size()) * job_->size(); }

  std::string description() const override {
    const std::string gpus =
        fmt::format("{} ({}){}", plural(std::ssize(sharers_) * job_->size(), "GPU"), model_, job_->in_words());
    return sharers_.size() == gpus_.size() ? gpus : fmt::format("{} sharing {}", plural(workers(), "worker"), gpus);
  }

  int steps_in_flight() const override { return 2; }
  // NCCL's guide warns that graphs can deadlock with several GPUs in one process.
  bool replays() const override { return settings_.fast_paths && gpus_.size() == 1; }
  bool wants_levels() const override { return settings_.precision != Precision::Fp32; }

  void require_memory(const std::vector<int64_t>& bytes) override {
    for (const auto& [gpu, sharers] : sharers_) {
      int64_t needed = 0;
      for (size_t i = 0; i < gpus_.size(); ++i) needed += gpus_[i] == gpu ? bytes[job_->rank() * gpus_.size() + i] : 0;
      size_t free = 0;
      size_t total = 0;
      const VisitedGpu visit(gpu);
      SOYBEAN_CUDA(cudaMemGetInfo, &free, &total);
      const int64_t spare = static_cast<int64_t>(free) - needed;
      if (spare < 0) {
        throw InputError("this run needs {} of memory on GPU {}, which has {} free of {}", format_bytes(needed), gpu,
                         format_bytes(static_cast<int64_t>(free)), format_bytes(static_cast<int64_t>(total)));
      }
      // Half of what is spare stays for the libraries' handles and code, NCCL's buffers, and padded copies of tiles.
      workspace_limit_ = std::min(workspace_limit_, spare / 2 / sharers);
    }
  }

  std::unique_ptr<Device> open(int worker) override {
    // The worker's thread also loads its inputs. Two cores of its share are left for NCCL's threads.
    const int64_t on_machine = std::ssize(gpus_) * job_->neighbours().size();
    set_thread_count(static_cast<int>(std::clamp<int64_t>(available_cores() / on_machine - 2, 1, 16)));
    return make_cuda_device(gpus_[worker % gpus_.size()], settings_, workspace_limit_, notices_);
  }

  std::unique_ptr<Communicator> connect(int worker, Device& device, const Connections& connections) override {
    return nccl_ ? nccl_->connect(worker, device, connections) : local_->connect(worker, device);
  }

  void abort() override { nccl_ ? nccl_->abort() : local_->abort(); }

 private:
  void enable_peer_access() const {
    for (const auto& [gpu, sharers] : sharers_) {
      for (const auto& [peer, others] : sharers_) {
        if (peer == gpu) continue;
        int possible = 0;
        SOYBEAN_CUDA(cudaDeviceCanAccessPeer, &possible, gpu, peer);
        if (possible == 0) {
          throw InputError(
              "GPU {} cannot read GPU {}'s memory, as it must once a GPU is listed twice. List each GPU once, "
              "or only one of them.",
              gpu, peer);
        }
        const VisitedGpu visit(gpu);
        const cudaError_t status = cudaDeviceEnablePeerAccess(peer, 0);
        cudaGetLastError();
        if (status != cudaErrorPeerAccessAlreadyEnabled) check_status(status, "cudaDeviceEnablePeerAccess");
      }
    }
  }

  std::shared_ptr<Job> job_;
  std::vector<int> gpus_;
  CudaSettings settings_;
  std::string model_;
  /// How many workers each GPU has.
  std::map<int, int> sharers_;
  int64_t workspace_limit_ = kMostWorkspaceBytes;
  std::shared_ptr<Notices> notices_ = std::make_shared<Notices>();
  std::optional<NcclNetwork> nccl_;
  std::optional<LocalNetwork> local_;
};

}  // namespace

GpuSurvey survey_gpus(bool opens_libraries) {
  GpuSurvey survey;
  survey.libraries = describe_cuda_libraries(false);
  // Without a driver the count is left unwritten.
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status != cudaSuccess || count == 0) {
    cudaGetLastError();
    survey.problem = why_no_gpu(status);
    return survey;
  }
  for (int gpu = 0; gpu < count; ++gpu) {
    cudaDeviceProp properties{};
    SOYBEAN_CUDA(cudaGetDeviceProperties, &properties, gpu);
    survey.gpus.push_back({properties.name, static_cast<int64_t>(properties.totalGlobalMem),
                           fmt::format("{}.{}", properties.major, properties.minor),
                           std::string(properties.uuid.bytes, sizeof properties.uuid.bytes)});
  }
  survey.driver = describe_driver();
  if (opens_libraries) survey.libraries = describe_cuda_libraries(true);
  return survey;
}

int64_t free_gpu_memory(int gpu) {
  size_t free = 0;
  size_t total = 0;
  const VisitedGpu visit(gpu);
  SOYBEAN_CUDA(cudaMemGetInfo, &free, &total);
  return static_cast<int64_t>(free);
}

std::unique_ptr<Backend> make_cuda_backend(const std::vector<int>& gpus, const CudaSettings& settings,
                                           const std::shared_ptr<Job>& job) {
  const GpuSurvey survey = survey_gpus();
  if (survey.gpus.empty()) throw InputError("there is no GPU: {}", survey.problem);
  for (const int gpu : gpus) {
    if (gpu < 0 || gpu >= std::ssize(survey.gpus)) {
      throw InputError("there is no GPU {}; this machine has {}, numbered from 0", gpu,
                       plural(std::ssize(survey.gpus), "GPU"));
    }
    if (settings.precision == Precision::Bf16 && std::stoi(survey.gpus[gpu].capability) < 8) {
      throw InputError(
          "GPU {} ({}) has no BF16 instructions: its compute capability is {}, and they came with 8.0, as did TF32. "
          "Leave out --precision, and it trains in float32.",
          gpu, survey.gpus[gpu].name, survey.gpus[gpu].capability);
    }
  }
  if (job->size() > 1) require_own_gpus(gpus, survey, *job);
  return std::make_unique<CudaBackend>(gpus, settings, survey.gpus[gpus.at(0)].name, job);
}

}  // namespace soybean
