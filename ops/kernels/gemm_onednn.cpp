#include <oneapi/dnnl/dnnl.h>

#include "engine/core/error.h"
#include "ops/kernels/gemm.h"

namespace soybean {

void cpu_gemm(const Gemm& gemm, const float* a, const float* b, float* c) {
  const dnnl_status_t status =
      dnnl_sgemm(gemm.a_transposed ? 'T' : 'N', gemm.b_transposed ? 'T' : 'N', gemm.m, gemm.n, gemm.k, 1, a,
                 gemm.a_stride, b, gemm.b_stride, gemm.accumulate ? 1 : 0, c, gemm.c_stride);
  if (status != dnnl_success) {
    throw RunError("oneDNN failed on a {} x {} x {} matrix product with status {}", gemm.m, gemm.n, gemm.k,
                   static_cast<int>(status));
  }
}

std::string cpu_library() {
  const dnnl_version_t& version = *dnnl_version();
  return fmt::format("oneDNN {}.{}.{}", version.major, version.minor, version.patch);
}

}  // namespace soybean
