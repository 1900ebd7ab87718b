#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <vector>

#include "engine/runtime/cuda_backend.h"
#include "tiling/plan/cuts.h"
#include "train/settings.h"

namespace soybean {

inline constexpr int kMaxWorkers = 256;
/// Of one CPU worker.
inline constexpr int kMaxThreads = 1024;

using BackendFactory = std::function<std::unique_ptr<Backend>()>;

/// What a GPU of so many bytes has for arenas and our kernels' workspace. The driver, NCCL and the libraries need the
/// rest.
inline int64_t usable_gpu_memory(int64_t bytes) { return bytes - std::min(bytes / 4, int64_t{2} << 30U); }

/// The devices of every rank of a job.
class Devices {
 public:
  enum class Kind { Cpu, Cuda, Any };

  /// Where nothing `runs`, the devices need not be present and may be a bare count. All ranks make one
  /// at once. Throws InputError.
  Devices(const DeviceSettings& settings, std::shared_ptr<Job> job, bool runs = true);
  /// In this process alone: the GPUs if there are any, and otherwise CPU workers. Only their number is checked.
  Devices(int cpu_workers, int threads, std::vector<int> gpus);

  Kind kind() const { return kind_; }
  bool runs() const { return runs_; }
  /// Whether the settings neither list nor count them.
  bool are_default() const { return are_default_; }
  /// Over all ranks.
  int count() const { return count_ * job_->size(); }
  Job& job() const { return *job_; }
  const std::shared_ptr<Job>& shared_job() const { return job_; }
  /// How the devices are cut where no topology says: between machines, then ranks, then a rank's workers.
  Cuts cuts() const;
  /// Those of this rank's workers, by number.
  const std::vector<int>& gpus() const { return gpus_; }
  /// This rank's share of its machine's cores.
  int cores() const { return cores_; }
  /// Of any rank's CPU workers.
  int most_threads() const { return most_threads_; }
  /// For present GPUs, what each worker of the job can have of what is free on its own; nothing for other devices.
  const std::vector<int64_t>& memory_per_worker() const { return memory_per_worker_; }
  /// For CPU workers that run, each one's share of what its machine has free; nothing for other devices.
  const std::vector<int64_t>& host_memory_per_worker() const { return host_memory_per_worker_; }
  Precision precision() const { return settings_.precision; }
  const char* precision_name() const {
    return precision() == Precision::Default ? "the default"
           : precision() == Precision::Fp32  ? "fp32"
           : precision() == Precision::Tf32  ? "tf32"
                                             : "bf16";
  }
  const CudaSettings& gpu_settings() const { return settings_; }
  void set_precision(Precision precision) { settings_.precision = precision; }
  /// That of the graphs' products.
  ElementType element_type() const {
    return precision() == Precision::Bf16 ? ElementType::BFloat16 : ElementType::Float32;
  }
  /// Whether those of this rank have instructions for it. Devices that are not present are taken to.
  bool multiplies_bfloat16() const;
  std::unique_ptr<Backend> make_backend() const;

 private:
  void choose(const std::string& text, bool runs);
  void choose_gpus(const std::string& text, bool runs);
  void share_memory(const std::map<int, int64_t>& reserved);

  std::shared_ptr<Job> job_;
  bool runs_ = true;
  bool are_default_ = false;
  Kind kind_ = Kind::Cpu;
  int count_ = 1;
  int threads_;
  int most_threads_ = threads_;
  int cores_ = 1;
  std::vector<int> gpus_;
  std::vector<int64_t> memory_per_worker_;
  std::vector<int64_t> host_memory_per_worker_;
  CudaSettings settings_;
};

}  // namespace soybean
