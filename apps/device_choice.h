#pragma once

#include <memory>
#include <vector>

#include "apps/options.h"
#include "engine/runtime/cuda_backend.h"
#include "tiling/plan/cuts.h"

namespace soybean {

inline constexpr int kMaxWorkers = 256;

/// What --devices and the flags that go with it ask for.
class DeviceChoice {
 public:
  enum class Kind { Cpu, Cuda, Any };

  /// For a command that runs nothing, the devices need not be present and may be a bare count. All ranks make one
  /// at once. Throws InputError.
  explicit DeviceChoice(const Options& options, bool runs = true);

  Kind kind() const { return kind_; }
  /// Over all ranks.
  int count() const { return count_ * job_->size(); }
  Job& job() const { return *job_; }
  /// How the devices are cut where no topology says: between machines, then ranks, then a rank's workers.
  Cuts cuts() const;
  /// This rank's share of its machine's cores.
  int cores() const { return cores_; }
  /// For present GPUs, the least that a worker can have of one; nothing for other devices.
  std::optional<int64_t> memory_per_worker() const { return memory_per_worker_; }
  void forbid_tf32() { settings_.precision = Precision::Fp32; }
  std::unique_ptr<Backend> make_backend() const;

 private:
  void choose(const std::string& text, bool runs);
  void choose_gpus(const std::string& text, bool runs);

  std::shared_ptr<Job> job_;
  Kind kind_ = Kind::Cpu;
  int count_ = 1;
  int threads_;
  int cores_ = 1;
  std::vector<int> gpus_;
  std::optional<int64_t> memory_per_worker_;
  CudaSettings settings_;
};

}  // namespace soybean
