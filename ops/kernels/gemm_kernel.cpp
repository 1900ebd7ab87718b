#include "engine/core/parallel.h"
#include "engine/core/stream.h"
#include "ops/kernels/cpu_loops.h"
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

/// Widens A and B into the workspace, without their gaps, and multiplies those.
std::unique_ptr<Kernel> widening_gemm(const Gemm& gemm) {
  const Gemm wide = Gemm::dense(gemm.m, gemm.n, gemm.k, gemm.a_transposed, gemm.b_transposed);
  const std::shared_ptr<Kernel> product =
      through_float32(cpu_gemm_kernel(wide), {{}, {Box(Shape{gemm.m, gemm.n})}, {}, gemm.type}, 0);
  const std::array copies = {BoxOp::strided(wide.a_storage(), wide.a_storage(), gemm.a_storage(), gemm.a_storage()),
                             BoxOp::strided(wide.b_storage(), wide.b_storage(), gemm.b_storage(), gemm.b_storage())};
  const int64_t a_start = round_up(product->workspace_bytes(), kAlignment);
  const std::array starts = {a_start, a_start + round_up(gemm.m * gemm.k * kElementBytes, kAlignment)};
  const auto body = [=](const KernelArgs& args) {
    KernelArgs widened = args;
    for (int i = 0; i < 2; ++i) {
      BoxOp copy = copies[i];
      copy.target = reinterpret_cast<float*>(args.workspace + starts[i]);
      copy.first = args.input(i, gemm.type);
      args.stream->apply(copy);
      widened.inputs[i] = copy.target.as<float>();
    }
    product->run(widened);
  };
  return make_kernel(body, starts[1] + gemm.k * gemm.n * kElementBytes);
}

}  // namespace

void run_gemm_on_cpu(const Gemm& gemm, const float* a, const float* b, float* c) {
  parallel_for(gemm.count, gemm.m * gemm.n, [&](Range some) {
    for (int64_t i = some.begin; i < some.end; ++i)
      cpu_gemm(gemm, a + i * gemm.steps[0], b + i * gemm.steps[1], c + i * gemm.steps[2]);
  });
}

std::unique_ptr<Kernel> cpu_gemm_kernel(const Gemm& gemm) {
  if (gemm.type == ElementType::BFloat16) {
#ifdef SOYBEAN_WITH_ONEDNN
    if (std::unique_ptr<Kernel> native = onednn_bfloat16_gemm(gemm)) return native;
#endif
    return widening_gemm(gemm);
  }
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
