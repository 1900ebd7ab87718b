#pragma once

#include "engine/device/cuda/cuda_stream.h"
#include "engine/device/cuda/launch.h"

namespace soybean {

inline constexpr int kThreadsPerBlock = 256;

template <typename Body>
__global__ void __launch_bounds__(kThreadsPerBlock)
    run_body(const Body body, const Operands operands, const int64_t count) {
  const int64_t step = int64_t{gridDim.x} * kThreadsPerBlock;
  for (int64_t i = int64_t{blockIdx.x} * kThreadsPerBlock + threadIdx.x; i < count; i += step) body(i, operands);
}

template <typename Body>
void launch(const Body& body, const Operands& operands, int64_t count, Stream& stream) {
  // Enough blocks to fill any GPU many times over; past that, threads loop.
  constexpr int64_t kMostBlocks = 1 << 16;
  const auto blocks = static_cast<unsigned>(std::clamp<int64_t>(divide_up(count, kThreadsPerBlock), 1, kMostBlocks));
  run_body<<<blocks, kThreadsPerBlock, 0, native_stream(stream)>>>(body, operands, count);
  check_status(cudaGetLastError(), "a kernel's launch");
}

}  // namespace soybean
