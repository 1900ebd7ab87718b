#pragma once

#include <memory>
#include <string>
#include <vector>

#include "engine/runtime/cuda_backend.h"

namespace soybean {

/// A line for each.
struct KernelFindings {
  std::vector<std::string> faults;
  /// Models that could not run, as for want of memory or of an algorithm of cuDNN's. The user's own still may.
  std::vector<std::string> refusals;
};

/// Trains a step of a small convolutional network and of a small transformer on one GPU, and on the CPU. `settings` has
/// the precision fp32 or bf16.
KernelFindings check_kernels(int gpu, const CudaSettings& settings);

/// Runs each collective, and sends and receives, among all workers and in both floating types. All ranks call it at
/// once, and get the same line for each fault.
std::vector<std::string> check_transfers(std::unique_ptr<Backend> backend);

}  // namespace soybean
