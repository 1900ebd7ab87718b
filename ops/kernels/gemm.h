#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "engine/core/alignment.h"
#include "engine/core/function_ref.h"
#include "engine/core/stored_form.h"
#include "engine/graph/chain.h"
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
  /// The element type of A, B and C. Only the kernels take bfloat16, and only for a C that is dense and not added to.
  /// They sum in float32.
  ElementType type = ElementType::Float32;
  /// The number of products, whose A, B and C start `steps` elements apart. Only `run_gemm_on_cpu` and
  /// `run_gemm_on_gpu` take several.
  int64_t count = 1;
  std::array<int64_t, 3> steps = {};
  /// Set for a B that is stored in fewer bits than `type`, and is widened as it is used. Its stride still counts
  /// elements. Only the kernels take one.
  std::optional<StoredForm> b_stored = {};

  /// A product whose matrices have no gaps between rows.
  static Gemm dense(int64_t m, int64_t n, int64_t k, bool a_transposed, bool b_transposed,
                    ElementType type = ElementType::Float32) {
    return {m, n, k, a_transposed, b_transposed, a_transposed ? m : k, b_transposed ? k : n, n, false, type};
  }

  /// With a B that is the input of `tile` that may be stored in 16 bits.
  Gemm with_weight_of(const Tile& tile) const {
    Gemm own = *this;
    if (tile.stored) own.b_stored = {*tile.stored};
    return own;
  }

  /// What a GPU takes for the widened strip of a stored B. It is enough for any matrix of an 8B model but its head.
  int64_t most_strip_bytes() const {
    const int64_t bytes = element_bytes(type);
    return b_stored ? round_up(std::min(n, std::max<int64_t>(
                                               (int64_t{128} << 20U) / bytes / std::max<int64_t>(k, 1) / 64 * 64, 64)) *
                                   k * bytes,
                               kAlignment)
                    : 0;
  }

  /// A and B as they are stored, with the gaps between their rows.
  Box a_storage() const { return Box(Shape{a_transposed ? k : m, a_stride}); }
  Box b_storage() const { return Box(Shape{b_transposed ? n : k, b_stride}); }
};

/// Multiplies in float32, on the calling thread's threads. Each part of C goes through `chain` while it is in the
/// cache; a bias has a value for each column, and the chain's other operands lie as C does. Of several products it does
/// the first, and starts to fetch the second.
void cpu_gemm(const Gemm& gemm, const float* a, const float* b, float* c, const Chain& chain = {},
              const Operands& operands = {});

/// A batch of up to this many samples is too small to hide the reading of a linear layer's weights.
inline constexpr int64_t kThinRows = 64;
inline constexpr int64_t kStripColumns = 1024;

struct StripReader {
  /// Arrays that lie as C would, and whose matching parts are fetched for `take`.
  std::span<const float* const> also_reads;
  /// Any thread may call it. The columns start at a multiple of kStripColumns, and are that many or all the rest.
  FunctionRef<void(int64_t row, Range columns, const float* values)> take;
};

/// Gives C to `reader` while it is in the cache, and stores none of it. A is transposed, and k from 1 to kThinRows.
void cpu_gemm_by_strips(const Gemm& gemm, const float* a, const float* b, const StripReader& reader);

/// As `cpu_gemm`, for each of `count` products, which share the threads.
void run_gemm_on_cpu(const Gemm& gemm, const float* a, const float* b, float* c);

/// Multiplies on the compute stream, with cuBLAS's plain calls; only in a build with CUDA. C may be float32 where A and
/// B are not.
void run_gemm_on_gpu(const Gemm& gemm, const float* a, const float* b, ElementPointer c, CudaContext& context);

/// A, B -> C and then `chain` on the CPU, as `cpu_gemm` takes it.
std::unique_ptr<Kernel> cpu_gemm_kernel(const Gemm& gemm, const Chain& chain = {});

inline constexpr int64_t kMostAddedDepth = 128;

/// Whether `small` has the result of `large` in shape, and a sum that is short enough to be done along with that one's.
inline bool can_add_to(const Gemm& large, const Gemm& small) {
  return small.m == large.m && small.n == large.n && small.type == large.type && small.m * small.n * small.k > 0 &&
         small.k <= std::min<int64_t>(large.k / 2, kMostAddedDepth) && !large.a_transposed && !small.a_transposed &&
         !small.b_stored;
}

/// A and B of each -> the sum of both products and then `chain`, in one pass over C. The two must pass `can_add_to`.
/// It is null for bfloat16s that our own kernel does not multiply.
std::unique_ptr<Kernel> cpu_gemm_sum_kernel(const Gemm& large, const Gemm& small, const Chain& chain);

/// The instruction set of our kernels, and any library beside them.
std::string cpu_library();

/// Only in a build with oneDNN.
std::string onednn_version();
bool has_bfloat16_matrix_units();

/// As `cpu_gemm_kernel` or, with an `addend`, `cpu_gemm_sum_kernel`, but never through a library or a wider type. So it
/// is null for bfloat16 unless `multiplies_bfloat16_pairs`.
std::unique_ptr<Kernel> own_gemm_kernel(const Gemm& gemm, const Chain& chain, const std::optional<Gemm>& addend = {});

/// A kernel for the processor's matrix units, or null if it has none. Only in a build with oneDNN.
std::unique_ptr<Kernel> onednn_bfloat16_gemm(const Gemm& gemm);

/// Whether the CPU multiplies bfloat16 as it is, and not by widening it.
bool cpu_multiplies_bfloat16();

/// A, B -> C and then `chain`, on a GPU; only in a build with CUDA. `context` must outlive the kernel.
std::unique_ptr<Kernel> cublas_gemm(const Gemm& gemm, const Chain& chain, CudaContext& context);

/// As `cublas_gemm` for a B that is stored in fewer bits, which it widens into the workspace, a strip at a time.
std::unique_ptr<Kernel> cublas_widening_gemm(const Gemm& gemm, const Chain& chain, CudaContext& context);

/// A product and GELU's tanh form on a GPU, in one kernel if that proves faster than `apart`; only in a build with
/// CUDA.
///
///     A, B, [bias] -> gelu(C), C           with `chain` nothing but any bias
///     A, B, x -> C * the slope of GELU at x       if it `is_gradient`
std::unique_ptr<Kernel> cublas_gemm_with_gelu(const Gemm& gemm, const Chain& chain, bool is_gradient,
                                              FunctionRef<std::unique_ptr<Kernel>()> apart, CudaContext& context);

}  // namespace soybean
