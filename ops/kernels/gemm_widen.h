// Packs a B that is stored in fewer bits than its product has. As vectors.h, it is read once for each instruction set.

#if defined(SOYBEAN_OPS_KERNELS_GEMM_WIDEN_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SOYBEAN_OPS_KERNELS_GEMM_WIDEN_H
#undef SOYBEAN_OPS_KERNELS_GEMM_WIDEN_H
#else
#define SOYBEAN_OPS_KERNELS_GEMM_WIDEN_H
#endif

#include "engine/core/simd.h"
#include "ops/kernels/gemm_panels.h"

HWY_BEFORE_NAMESPACE();
namespace soybean::HWY_NAMESPACE {

/// Widens elements of NF4, from one that starts a vector within its block, for as long as whole vectors are left.
/// Returns how many.
template <typename T>
HWY_INLINE int64_t widen_nf4_vectors([[maybe_unused]] StoredForm form, [[maybe_unused]] const void* stored,
                                     [[maybe_unused]] int64_t first, [[maybe_unused]] int64_t count,
                                     [[maybe_unused]] T* to) {
#if HWY_TARGET <= HWY_AVX2
  if (form.block() < kLanes || first % kLanes != 0) return 0;
  const hn::RebindToUnsigned<decltype(kFloats)> words;
  alignas(64) static constexpr std::array<float, 16> kLevels = nf4_levels();
  const auto shifts = hn::And(hn::ShiftLeft<2>(hn::Iota(words, 0)), hn::Set(words, 31));
  int64_t done = 0;
  for (; done + kLanes <= count; done += kLanes) {
    const uint32_t* block =
        static_cast<const uint32_t*>(stored) + ((first + done) >> form.block_bits) * form.block_words();
    const uint32_t* codes = block + 1 + ((first + done) & (form.block() - 1)) / 8;
    const auto look_up = [&](auto indices, int64_t table) HWY_ATTR {
      const auto within = hn::And(indices, hn::Set(words, kLanes - 1));
      return hn::TableLookupLanes(hn::Load(kFloats, kLevels.data() + table), hn::IndicesFromVec(kFloats, within));
    };
#if HWY_TARGET <= HWY_AVX3
    const Vector levels =
        look_up(hn::IfThenElse(hn::FirstN(words, 8), hn::Set(words, codes[0]), hn::Set(words, codes[1])) >> shifts, 0);
#else
    const auto own = hn::Set(words, codes[0]) >> shifts;
    const Vector levels =
        hn::IfThenElse(hn::RebindMask(kFloats, hn::TestBit(own, hn::Set(words, 8))), look_up(own, 8), look_up(own, 0));
#endif
    const Vector values = hn::Mul(levels, hn::Set(kFloats, StoredForm::scale_of(block)));
    if constexpr (std::is_same_v<T, float>) {
      hn::StoreU(values, kFloats, to + done);
    } else {
      Steps<T>::store_rounded(values, to + done, kLanes);
    }
  }
  return done;
#else
  return 0;
#endif
}

template <typename T>
HWY_INLINE void widen_run(StoredForm form, const void* stored, int64_t first, int64_t count, T* to) {
  const auto convert = [&](const auto* from) HWY_ATTR {
    vectorised({0, count}, [=](int64_t i) HWY_ATTR { to[i] = T(static_cast<float>(from[first + i])); });
  };
  if (form.type == ElementType::BFloat16) return convert(static_cast<const BFloat16*>(stored));
  if (form.type == ElementType::Float16) return convert(static_cast<const Float16*>(stored));
  for (int64_t i = widen_nf4_vectors(form, stored, first, count, to); i < count; ++i)
    to[i] = T(form.value(stored, first + i));
}

/// As `pack_b`, through a buffer of a few columns that stays in the cache.
template <typename T>
void pack_stored_b(const Gemm& gemm, const void* stored, Range columns, Range depth, float* to) {
  constexpr int64_t kSlice = 64;
  thread_local const auto buffer = hwy::AllocateAligned<float>(kSlice * kRowStep);
  T* wide = reinterpret_cast<T*>(buffer.get());
  const StoredForm form = gemm.b_stored.value();
  const int64_t stride = gemm.b_transposed ? kRowStep * Steps<T>::kElements : kSlice;
  for (int64_t column = 0; column < columns.size(); column += kSlice) {
    const Range slice{columns.begin + column, std::min(columns.begin + column + kSlice, columns.end)};
    const Range rows = gemm.b_transposed ? slice : depth;
    const Range run = gemm.b_transposed ? depth : slice;
    for (int64_t row = 0; row < rows.size(); ++row)
      widen_run(form, stored, (rows.begin + row) * gemm.b_stride + run.begin, run.size(), wide + row * stride);
    pack_b(Stored<T>{wide, stride, gemm.b_transposed}, {0, slice.size()}, {0, depth.size()},
           to + column * padded_steps(steps_in<T>(depth.size())));
  }
}

/// The lines of memory that `pack_stored_b` will read.
inline Prefetcher stored_lines(const Gemm& gemm, const void* stored, Range columns, Range depth) {
  if (columns.empty() || depth.empty()) return {};
  const StoredForm form = gemm.b_stored.value();
  const Range rows = gemm.b_transposed ? columns : depth;
  const Range run = gemm.b_transposed ? depth : columns;
  const int64_t start = form.bytes_before(run.begin);
  return {static_cast<const char*>(stored) + form.bytes_before(rows.begin * gemm.b_stride) + start, rows.size(),
          form.bytes_before(round_up(run.end, form.block())) - start, form.bytes_before(gemm.b_stride)};
}

}  // namespace soybean::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
