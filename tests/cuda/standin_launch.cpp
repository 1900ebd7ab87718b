// Stands in for the .cu files: the same threads, run one after another when the stand-in's stream gets to them.

#define SOYBEAN_COMPILES_LAUNCHES
#include "engine/core/function_ref.h"
#include "engine/device/cuda/cuda_stream.h"
#include "engine/device/cuda/threads.h"
#include "tests/standin/standin.h"

namespace soybean {
namespace {

template <typename Body>
void start(const Launch& launch, Pair blocks, Pair threads, std::function<void()> kernel,
           const void* workspace = nullptr) {
  if (standin::is_idle(typeid(Body).name())) kernel = [] {};
  std::vector<const void*> pointers = {launch.pass, workspace};
  pointers.insert(pointers.end(), launch.operands.inputs.begin(), launch.operands.inputs.end());
  pointers.insert(pointers.end(), launch.operands.outputs.begin(), launch.operands.outputs.end());
  const bool fits = blocks.x > 0 && blocks.y > 0 && blocks.y <= 65535 && threads.x * threads.y > 0 &&
                    threads.x * threads.y <= kBlockThreads;
  check_status(fits ? standin::launch(native_stream(*launch.stream), std::move(kernel), pointers)
                    : cudaErrorInvalidConfiguration,
               "a kernel's launch");
}

/// Backwards, since a GPU promises no order.
void for_each(Pair count, FunctionRef<void(Pair)> visit) {
  for (uint32_t y = count.y; y-- > 0;) {
    for (uint32_t x = count.x; x-- > 0;) visit({x, y});
  }
}

template <typename T, int W, typename Body>
void reduce_row(const Body& body, const Operands& operands, int64_t columns, int64_t elements, uint32_t row) {
  typename Body::Sum sum{};
  for (int thread = 0; thread < kWarpThreads; ++thread)
    sum = sum + row_thread<T, W>(body, operands, columns, elements, row, thread);
  body.finish(Spot<T, 1>{operands, row, 0, row}, sum);
}

}  // namespace

template <typename Body>
void launch_elementwise(const Body& body, const Launch& launch) {
  with_spot<Body>(launch, 0, [&]<typename T, int W>() {
    const Geometry geometry = Geometry::for_elements<Body>(launch.grid, W);
    start<Body>(launch, geometry.blocks, geometry.threads, [=] {
      for_each(geometry.blocks, [&](Pair block) {
        for_each({geometry.threads.x, std::min(geometry.threads.y, geometry.rows + 1)}, [&](Pair thread) {
          elementwise_thread<T, W>(body, launch.operands, launch.chain, launch.pass, geometry, block, thread);
        });
      });
    });
  });
}

template <typename Body>
void launch_column_sums(const Body& body, const Launch& launch, ColumnParts parts, float* workspace) {
  with_spot<Body>(launch, 0, [&]<typename T, int W>() {
    using Block = ColumnBlock<T, W, Body>;
    const Geometry geometry = Geometry::for_sums(launch.grid, W, parts);
    const auto kernel = [=] {
      for_each(geometry.blocks, [&](Pair place) {
        std::vector<float> shared(Block::kSharedFloats, NAN);
        const Block block(geometry, parts.sets, place);
        for_each(geometry.threads, [&](Pair thread) { block.sum_rows(body, launch.operands, thread, shared.data()); });
        for_each(geometry.threads, [&](Pair thread) { block.sum_threads(thread, shared.data(), workspace); });
      });
    };
    start<Body>(launch, geometry.blocks, geometry.threads, kernel, workspace);
  });
  launch_sum_of_parts(body, launch, parts, workspace);
}

template <typename Body>
void launch_row_reduction(const Body& body, const Launch& launch, int64_t elements) {
  with_spot<Body>(launch, elements, [&]<typename T, int W>() {
    const Pair rows{static_cast<uint32_t>(launch.grid.rows), 1};
    start<Body>(launch, rows, {kWarpThreads, 1}, [=] {
      for_each(rows, [&](Pair row) { reduce_row<T, W>(body, launch.operands, launch.grid.columns, elements, row.x); });
    });
  });
}

template <typename First, typename Sums, typename Last>
void launch_row_pass(const RowPass<First, Sums, Last>& pass, const Launch& launch) {
  with_spot<Last>(launch, 0, [&]<typename T, int W>() {
    const Pair rows{static_cast<uint32_t>(launch.grid.rows), 1};
    start<Last>(launch, rows, {kWarpThreads, 1}, [=] {
      for_each(rows, [&](Pair row) {
        const auto run = [&](const auto& stage) {
          for (int thread = kWarpThreads; thread-- > 0;)
            row_stage_thread<T, W>(stage, launch.pass, launch.grid.columns, row.x, thread);
        };
        run(pass.first);
        reduce_row<T, W>(pass.sums.body, pass.sums.operands, launch.grid.columns, launch.grid.elements(), row.x);
        run(pass.last);
      });
    });
  });
}

int64_t sort_workspace_bytes(KeySort sort) { return sort.count * int64_t{sizeof(uint64_t)}; }

void launch_sort(KeySort sort, const uint64_t* keys, uint64_t* sorted, std::span<std::byte> workspace, Stream& stream) {
  const auto kernel = [=] {
    std::ranges::fill(workspace, std::byte{0xff});
    std::copy_n(keys, sort.count, sorted);
    std::ranges::stable_sort(sorted, sorted + sort.count, {}, [&](uint64_t key) {
      return key << (64 - sort.end_bit) >> (64 - sort.end_bit + sort.first_bit);
    });
  };
  check_status(std::ssize(workspace) < sort_workspace_bytes(sort)
                   ? cudaErrorInvalidValue
                   : standin::launch(native_stream(stream), kernel, {keys, sorted, workspace.data()}),
               "a sort");
}

}  // namespace soybean

#include "engine/device/cuda/box_op_body.h"
#include "engine/device/cuda/pixels_body.h"
#include "engine/device/cuda/proof_body.h"
#include "ops/bodies.h"
