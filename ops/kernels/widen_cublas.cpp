#include "engine/device/cuda/cuda_context.h"
#include "engine/device/grids.h"
#include "ops/kernels/chain.h"
#include "ops/kernels/loops.h"
#include "ops/kernels/widen_body.h"

namespace soybean {

std::unique_ptr<Kernel> cublas_widening_gemm(const Gemm& gemm, const Chain& chain, CudaContext& context) {
  const int64_t room = std::min(context.workspace_limit() / 2, gemm.most_strip_bytes()) / element_bytes(gemm.type);
  // A strip has the whole sum for some of C's columns.
  const int64_t strips =
      room >= gemm.n * gemm.k ? 1 : divide_up(gemm.n, std::max<int64_t>(room / gemm.k / 64 * 64, 64));
  const int64_t width = std::min(round_up(divide_up(gemm.n, strips), 64), gemm.n);
  const auto strip_of = [gemm](int64_t columns) {
    Gemm strip = gemm;
    strip.b_stored.reset();
    strip.n = columns;
    strip.b_stride = gemm.b_transposed ? gemm.k : columns;
    return strip;
  };
  // One strip is an ordinary product, which may take its chain as an epilogue.
  const std::shared_ptr<Kernel> whole = width == gemm.n ? cublas_gemm(strip_of(width), chain, context) : nullptr;
  WorkspaceLayout layout(whole ? whole->workspace_bytes() : 0);
  const auto wide = layout.add(width * gemm.k, gemm.type);
  const auto run = [=, form = gemm.b_stored.value(), &context](const KernelArgs& args) {
    for (int64_t first = 0; first < gemm.n; first += width) {
      const Gemm strip = strip_of(std::min(width, gemm.n - first));
      launch_elementwise(
          WidenBody{form, gemm.b_transposed ? first * gemm.b_stride : first, gemm.b_stride},
          Launch{grid_of(strip.b_storage()), gemm.type, {{args.inputs[1]}, {wide.in(args)}}, args.stream});
      KernelArgs widened = args;
      widened.inputs[1] = wide.in(args);
      whole ? whole->run(widened)
            : run_gemm_on_gpu(strip, args.inputs[0], wide.in(args), args.output(0, gemm.type) + first, context);
    }
  };
  return then_on_gpu(make_kernel(run, layout.bytes()), {{}, {Box(Shape{gemm.m, gemm.n})}, {}, gemm.type},
                     whole ? Chain() : chain);
}

}  // namespace soybean
