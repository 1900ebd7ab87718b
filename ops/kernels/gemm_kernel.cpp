#include "engine/core/parallel.h"
#include "ops/kernels/gemm.h"

namespace soybean {
namespace {

constexpr int64_t kPanelRows = 256;
constexpr int64_t kPanelColumns = 1024;
/// Not a power of two, so that a panel's rows fall into different cache sets.
constexpr int64_t kPanelStride = kPanelColumns + 16;

/// Computes the columns `columns` of C, from panels of B copied to `panel`.
void multiply_by_panels(const Gemm& gemm, const KernelArgs& args, Range columns, float* panel) {
  for (int64_t row = 0; row < gemm.k; row += kPanelRows) {
    for (int64_t column = columns.begin; column < columns.end; column += kPanelColumns) {
      Gemm part = gemm;
      part.k = std::min(kPanelRows, gemm.k - row);
      part.n = std::min(kPanelColumns, columns.end - column);
      part.b_stride = kPanelStride;
      part.accumulate = gemm.accumulate || row > 0;
      for (int64_t i = 0; i < part.k; ++i)
        std::copy_n(args.inputs[1] + (row + i) * gemm.b_stride + column, part.n, panel + i * kPanelStride);
      cpu_gemm(part, args.inputs[0] + row * (gemm.a_transposed ? gemm.a_stride : 1), panel, args.outputs[0] + column);
    }
  }
}

}  // namespace

std::unique_ptr<Kernel> cpu_gemm_kernel(const Gemm& gemm) {
  // Unpacked, a large B is read down its columns a cache line at a time, which takes twice as long as the
  // arithmetic. With very few rows of C, reading B is the whole cost either way.
  if (gemm.b_transposed || gemm.m < 16 || gemm.m >= kPackedGemmExtent || gemm.n * gemm.k < kPanelRows * kPanelColumns) {
    return make_kernel(
        [gemm](const KernelArgs& args) { cpu_gemm(gemm, args.inputs[0], args.inputs[1], args.outputs[0]); });
  }
  const auto threads = static_cast<int>(std::clamp<int64_t>(gemm.n / 16, 1, thread_count()));
  const auto body = [gemm, threads](const KernelArgs& args) {
    parallel_run(threads, [&](int thread) {
      const Range lines = Range{0, divide_up(gemm.n, 16)}.part(thread, threads);
      multiply_by_panels(gemm, args, {16 * lines.begin, std::min(16 * lines.end, gemm.n)},
                         reinterpret_cast<float*>(args.workspace) + thread * kPanelRows * kPanelStride);
    });
  };
  return make_kernel(body, threads * kPanelRows * kPanelStride * kElementBytes);
}

}  // namespace soybean
