#pragma once

#include <cstdint>
#include <string>

#include "engine/graph/op.h"

namespace soybean {

/// C[m, n] = A[m, k] · B[k, n], plus C itself if `accumulate`. Each matrix is row-major with its rows `*_stride`
/// elements apart; a transposed one is stored as [k, m] or [n, k].
struct Gemm {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  bool a_transposed = false;
  bool b_transposed = false;
  int64_t a_stride = 0;
  int64_t b_stride = 0;
  int64_t c_stride = 0;
  bool accumulate = false;

  /// With no gaps between rows.
  static Gemm dense(int64_t m, int64_t n, int64_t k, bool a_transposed, bool b_transposed) {
    return {m, n, k, a_transposed, b_transposed, a_transposed ? m : k, b_transposed ? k : n, n};
  }
};

/// oneDNN packs the operands of a product only if C has about this many rows. With fewer it reads them where they
/// lie, which is slow if their rows are long.
inline constexpr int64_t kPackedGemmExtent = 288;

/// Runs on the calling thread's threads: through oneDNN, or Eigen in a build without it.
void cpu_gemm(const Gemm& gemm, const float* a, const float* b, float* c);

/// A, B -> C on the CPU.
std::unique_ptr<Kernel> cpu_gemm_kernel(const Gemm& gemm);

/// Which of those it is, with its version.
std::string cpu_library();

/// A, B -> C on a GPU; only in a build with CUDA. `context` must outlive the kernel.
std::unique_ptr<Kernel> cublas_gemm(const Gemm& gemm, CudaContext& context);

}  // namespace soybean
