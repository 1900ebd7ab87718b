#pragma once

#include <vector>

#include "engine/device/cuda/fast_path.h"
#include "engine/device/cuda/proof_body.h"

namespace soybean {

/// Operands of a tile's sizes on a GPU, on which kernels are tried. Its calls wait for the GPU.
class Trial {
 public:
  /// Both arguments must outlive it.
  Trial(const TrialTile& tile, CudaContext& context);
  Trial(const Trial&) = delete;
  Trial& operator=(const Trial&) = delete;
  ~Trial();

  void take_reference(Kernel& plain);
  /// The largest ‖tested − reference‖ / ‖reference‖ among the outputs, or NaN.
  double distance(Kernel& kernel);
  bool loses_nan(Kernel& kernel) { return plain_keeps_nan_ && !keeps_nan(kernel); }
  bool overflows(Kernel& kernel) { return plain_stays_finite_ && !stays_finite(kernel); }
  /// Times a kernel that has run before.
  float milliseconds(Kernel& kernel);

 private:
  using Outputs = std::array<float*, kMaxOperands>;

  float* allocate(int64_t bytes);
  void synchronize() const;
  void fill(const float* values, TrialTile::Operand operand, int seed = 0) const;
  void run(Kernel& kernel, const Outputs& outputs);
  bool keeps_nan(Kernel& kernel);
  bool stays_finite(Kernel& kernel);
  /// The sums of the squares of a − b, and of b.
  std::pair<double, double> squares(const float* a, const float* b, TrialTile::Operand operand);

  const TrialTile& tile_;
  std::vector<DistanceBody::Sum> sums_;
  std::vector<Memory> memory_;
  Memory workspace_;
  int64_t workspace_bytes_ = 0;
  KernelArgs args_;
  Outputs reference_{};
  Outputs tested_{};
  float* sums_on_gpu_ = nullptr;
  bool plain_keeps_nan_ = true;
  bool plain_stays_finite_ = false;
};

/// Lets a kernel of the CPU's run in a trial, by copying its operands each way.
std::unique_ptr<Kernel> through_host(std::shared_ptr<Kernel> on_cpu, const TrialTile& tile);

}  // namespace soybean
