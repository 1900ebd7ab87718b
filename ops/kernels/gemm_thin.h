// The products of a large linear layer with a small batch, whose time is that of reading the weights. Each takes them
// in the order in which they lie, and fetches them while it multiplies. As vectors.h, it is read once for each
// instruction set.

#if defined(SOYBEAN_OPS_KERNELS_GEMM_THIN_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SOYBEAN_OPS_KERNELS_GEMM_THIN_H
#undef SOYBEAN_OPS_KERNELS_GEMM_THIN_H
#else
#define SOYBEAN_OPS_KERNELS_GEMM_THIN_H
#endif

#include "ops/kernels/gemm_panels.h"

HWY_BEFORE_NAMESPACE();
namespace soybean::HWY_NAMESPACE {

/// Multiplies a few rows of A by a transposed B. The two swap roles, so that only the small one is transposed.
inline void multiply_swapped(const GemmPart& part) {
  const PackingSpace space;
  const Operand weights{part.b, part.gemm.b_stride, true};
  const int64_t width = round_up(part.rows.size(), kColumns);
  const int64_t most = even_share(part.depth.size(), packed_b_size() / width / kLine * kLine, kLine);
  // [kRows, width]
  float* sums = space.a + kRows * kRowStep;
  for (int64_t start = part.depth.begin; start < part.depth.end; start += most) {
    const Range depth = {start, std::min(start + most, part.depth.end)};
    pack_b({part.a, part.gemm.a_stride, true}, part.rows, depth, space.b);
    const int64_t step = even_share(depth.size(), kGemmSteps, kLine);
    const auto columns_from = [&](int64_t first) { return Range{first, std::min(first + kRows, part.columns.end)}; };
    for (int64_t first = part.columns.begin; first < part.columns.end; first += kRows) {
      const Range columns = columns_from(first);
      Prefetcher next = weights.lines(columns_from(columns.end), depth).doubled();
      for (int64_t k = depth.begin; k < depth.end; k += step) {
        const Range some = {k, std::min(k + step, depth.end)};
        const Operand a = panels_of_a(weights, columns, some, space.a);
        for (int64_t row = 0; row < part.rows.size(); row += kColumns) {
          const float* b = space.b + row * padded_steps(depth.size()) + (k - start) * kColumns;
          const int64_t count = std::min(kColumns, part.rows.size() - row);
          kernel_for<false>(columns.size(), count)(
              {a, b, some.size(), sums + row, width, columns.size(), count, k > start, sums}, next);
        }
      }
      const bool adds = part.gemm.accumulate || start > part.depth.begin;
      for (int64_t row = 0; row < part.rows.size(); ++row) {
        float* c = part.c + (part.rows.begin + row) * part.gemm.c_stride + first;
        for (int64_t i = 0; i < columns.size(); ++i) c[i] = (adds ? c[i] : 0) + sums[i * width + row];
      }
    }
  }
  apply_chain_to({part.c, part.rows.begin * part.gemm.c_stride + part.columns.begin, part.rows.size(),
                  part.gemm.c_stride, part.columns.begin, part.columns.size()},
                 part.chain, part.operands);
}

/// As `cpu_gemm_by_strips`, for the rows and columns of `part`.
inline void multiply_in_strips(const GemmPart& part, const StripReader& reader) {
  constexpr int64_t kStep = kStripColumns + kLine;
  static_assert(kRows * (kRowStep + kStep) <= kTransposedRows * kRowStep);
  const PackingSpace space;
  const Gemm& gemm = part.gemm;
  float* strip = space.a + kRows * kRowStep;
  for (int64_t first = part.columns.begin; first < part.columns.end; first += kStripColumns) {
    const Range columns = {first, std::min(first + kStripColumns, part.columns.end)};
    pack_b({part.b, gemm.b_stride, gemm.b_transposed}, columns, part.depth, space.b);
    for (int64_t top = part.rows.begin; top < part.rows.end; top += kRows) {
      const Range rows = {top, std::min(top + kRows, part.rows.end)};
      const Operand a = panels_of_a({part.a, gemm.a_stride, false}, rows, part.depth, space.a);
      size_t fetched = 0;
      Prefetcher ahead;
      for (int64_t column = 0; column < columns.size(); column += kColumns) {
        if (ahead.is_done() && fetched < reader.also_reads.size())
          ahead = Operand{reader.also_reads[fetched++], gemm.c_stride, true}.lines(rows, columns).doubled();
        const int64_t count = std::min(kColumns, columns.size() - column);
        kernel_for<true>(rows.size(), count)({a, space.b + column * padded_steps(gemm.k), gemm.k, strip + column, kStep,
                                              rows.size(), count, false, strip + column},
                                             ahead);
      }
      for (int64_t row = rows.begin; row < rows.end; ++row) reader.take(row, columns, strip + (row - top) * kStep);
    }
  }
}

}  // namespace soybean::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
