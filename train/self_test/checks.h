#pragma once

#include <memory>
#include <string>
#include <vector>

#include "engine/runtime/cuda_backend.h"

namespace soybean {

// Each returns a line for each fault that it finds.

/// Trains a step of a small convolutional network and of a small transformer on one GPU, and on the CPU. `settings` has
/// the precision fp32 or bf16.
std::vector<std::string> check_kernels(int gpu, const CudaSettings& settings);

/// Runs each collective, and sends and receives, among all workers and in both floating types. All ranks call it at
/// once, and get the same lines.
std::vector<std::string> check_transfers(std::unique_ptr<Backend> backend);

}  // namespace soybean
