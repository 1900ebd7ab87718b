#pragma once

#include <memory>
#include <vector>

#include "engine/runtime/cuda_backend.h"
#include "tests/standin/standin.h"

namespace soybean {

/// Pretend GPUs with room to spare, in an order of work drawn from `seed`.
standin::Settings roomy_gpus(uint64_t seed);

/// The production CUDA back end on a fresh stand-in that forbids allocation once workers are connected.
std::unique_ptr<Backend> make_standin_backend(const std::vector<int>& gpus, const CudaSettings& settings,
                                              const standin::Settings& machine);

/// Calls `use` with the context of a worker on a fresh stand-in, and checks that it was used rightly.
void with_standin_context(const CudaSettings& settings, int64_t workspace_limit, FunctionRef<void(CudaContext&)> use);

/// 0 to count - 1.
std::vector<int> first_gpus(int count);

}  // namespace soybean
