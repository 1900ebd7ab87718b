#include <limits>

#include "engine/core/error.h"
#include "engine/device/cuda/cuda_context.h"
#include "engine/graph/op.h"
#include "ops/kernels/gemm.h"

namespace soybean {

// cuBLAS is column-major, and a row-major matrix is its own transpose there: so C = A·B is run as Cᵀ = Bᵀ·Aᵀ.
std::unique_ptr<Kernel> cublas_gemm(const Gemm& gemm, CudaContext& context) {
  if (std::max({gemm.m, gemm.n, gemm.k}) > std::numeric_limits<int>::max()) {
    throw InputError("a {} x {} x {} matrix product is too large for cuBLAS; add devices", gemm.m, gemm.n, gemm.k);
  }
  return make_kernel([gemm, &context](const KernelArgs& args) {
    SOYBEAN_ASSERT(args.stream == &context.stream());
    const float alpha = 1;
    const float beta = gemm.accumulate ? 1 : 0;
    const auto op = [](bool transposed) { return transposed ? CUBLAS_OP_T : CUBLAS_OP_N; };
    const auto narrow = [](int64_t value) { return static_cast<int>(value); };
    SOYBEAN_CUDA(cublasSgemm, context.cublas(), op(gemm.b_transposed), op(gemm.a_transposed), narrow(gemm.n),
                 narrow(gemm.m), narrow(gemm.k), &alpha, args.inputs[1], narrow(gemm.b_stride), args.inputs[0],
                 narrow(gemm.a_stride), &beta, args.outputs[0], narrow(gemm.c_stride));
  });
}

}  // namespace soybean
