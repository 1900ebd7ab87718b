#pragma once

#include <cub/warp/warp_reduce.cuh>

#include "engine/device/cuda/cuda_stream.h"
#include "engine/device/cuda/threads.h"

namespace soybean {

template <typename T, int W, typename Body>
__global__ void __launch_bounds__(kBlockThreads)
    elementwise_kernel(const __grid_constant__ Body body, const __grid_constant__ Operands operands,
                       const __grid_constant__ Chain chain, const PassState* pass,
                       const __grid_constant__ Geometry geometry) {
  elementwise_thread<T, W>(body, operands, chain, pass, geometry, {blockIdx.x, blockIdx.y}, {threadIdx.x, threadIdx.y});
}

template <typename T, int W, typename Body>
__global__ void __launch_bounds__(kBlockThreads)
    column_sums_kernel(const __grid_constant__ Body body, const __grid_constant__ Operands operands,
                       const __grid_constant__ Geometry geometry, const uint32_t sets, float* partials) {
  using Block = ColumnBlock<T, W, Body>;
  __shared__ float shared[Block::kSharedFloats];
  const Block block(geometry, sets, {blockIdx.x, blockIdx.y});
  block.sum_rows(body, operands, {threadIdx.x, threadIdx.y}, shared);
  __syncthreads();
  block.sum_threads({threadIdx.x, threadIdx.y}, shared, partials);
}

inline constexpr int kBlockWarps = kBlockThreads / kWarpThreads;

/// What the calling warp does for a row of a reduction.
template <typename T, int W, typename Body>
__device__ void reduce_row(const Body& body, const Operands& operands, int64_t columns, int64_t elements,
                           uint32_t row) {
  using Sum = typename Body::Sum;
  using Reduce = cub::WarpReduce<Sum>;
  __shared__ typename Reduce::TempStorage storage[kBlockWarps];
  const Sum own = row_thread<T, W>(body, operands, columns, elements, row, static_cast<int>(threadIdx.x));
  const Sum sum = Reduce(storage[threadIdx.y]).Reduce(own, [](const Sum& a, const Sum& b) { return a + b; });
  if (threadIdx.x == 0) body.finish(Spot<T, 1>{operands, row, 0, row}, sum);
}

/// Each warp has a row.
template <typename T, int W, typename Body>
__global__ void __launch_bounds__(kBlockThreads)
    row_reduction_kernel(const __grid_constant__ Body body, const __grid_constant__ Operands operands, const Grid grid,
                         const int64_t elements) {
  const uint32_t row = blockIdx.x * kBlockWarps + threadIdx.y;
  if (row < grid.rows) reduce_row<T, W>(body, operands, grid.columns, elements, row);
}

template <typename T, int W, typename Pass>
__global__ void __launch_bounds__(kBlockThreads)
    row_pass_kernel(const __grid_constant__ Pass stages, const PassState* pass, const Grid grid) {
  const uint32_t row = blockIdx.x * kBlockWarps + threadIdx.y;
  if (row >= grid.rows) return;
  row_stage_thread<T, W>(stages.first, pass, grid.columns, row, static_cast<int>(threadIdx.x));
  reduce_row<T, W>(stages.sums.body, stages.sums.operands, grid.columns, grid.rows * grid.columns, row);
  // The warp's other threads may now read what its first has finished.
  __syncwarp();
  row_stage_thread<T, W>(stages.last, pass, grid.columns, row, static_cast<int>(threadIdx.x));
}

template <typename... Parameters>
void start(void (*kernel)(Parameters...), Pair blocks, Pair threads, const Launch& launch,
           std::type_identity_t<Parameters>... arguments) {
  void* pointers[] = {&arguments...};
  check_status(cudaLaunchKernel(reinterpret_cast<const void*>(kernel), dim3(blocks.x, blocks.y),
                                dim3(threads.x, threads.y), pointers, 0, native_stream(*launch.stream)),
               "a kernel's launch");
}

template <typename Body>
void launch_elementwise(const Body& body, const Launch& launch) {
  with_spot<Body>(launch, 0, [&]<typename T, int W>() {
    const Geometry geometry = Geometry::for_elements<Body>(launch.grid, W);
    start(elementwise_kernel<T, W, Body>, geometry.blocks, geometry.threads, launch, body, launch.operands,
          launch.chain, launch.pass, geometry);
  });
}

template <typename Body>
void launch_column_sums(const Body& body, const Launch& launch, ColumnParts parts, float* workspace) {
  with_spot<Body>(launch, 0, [&]<typename T, int W>() {
    const Geometry geometry = Geometry::for_sums(launch.grid, W, parts);
    start(column_sums_kernel<T, W, Body>, geometry.blocks, geometry.threads, launch, body, launch.operands, geometry,
          static_cast<uint32_t>(parts.sets), workspace);
  });
  launch_sum_of_parts(body, launch, parts, workspace);
}

template <typename Body>
void launch_row_reduction(const Body& body, const Launch& launch, int64_t elements) {
  with_spot<Body>(launch, elements, [&]<typename T, int W>() {
    const Pair blocks{static_cast<uint32_t>(divide_up(launch.grid.rows, kBlockWarps)), 1};
    start(row_reduction_kernel<T, W, Body>, blocks, {kWarpThreads, kBlockWarps}, launch, body, launch.operands,
          launch.grid, elements);
  });
}

template <typename First, typename Sums, typename Last>
void launch_row_pass(const RowPass<First, Sums, Last>& pass, const Launch& launch) {
  with_spot<Last>(launch, 0, [&]<typename T, int W>() {
    const Pair blocks{static_cast<uint32_t>(divide_up(launch.grid.rows, kBlockWarps)), 1};
    start(row_pass_kernel<T, W, RowPass<First, Sums, Last>>, blocks, {kWarpThreads, kBlockWarps}, launch, pass,
          launch.pass, launch.grid);
  });
}

}  // namespace soybean
