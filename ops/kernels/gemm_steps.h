// How a matrix product reads and multiplies each type. A step of its sum takes 32 bits of A and of B: one float, or two
// bfloat16s that are neighbours in the sum. Packed panels therefore look alike for both. As vectors.h, it is read once
// for each instruction set.

#if defined(SOYBEAN_OPS_KERNELS_GEMM_STEPS_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SOYBEAN_OPS_KERNELS_GEMM_STEPS_H
#undef SOYBEAN_OPS_KERNELS_GEMM_STEPS_H
#else
#define SOYBEAN_OPS_KERNELS_GEMM_STEPS_H
#endif

#include "ops/kernels/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace soybean::HWY_NAMESPACE {

template <typename T>
struct Steps;

template <>
struct Steps<float> {
  static constexpr int64_t kElements = 1;

  /// A vector of steps of one sum, of which `depth` elements are left.
  static HWY_INLINE Vector along(const float* from, int64_t depth) { return load_some(from, depth); }

  /// One step of each of `count` sums that lie side by side, and whose elements are `stride` apart.
  static HWY_INLINE Vector across(const float* from, int64_t count, int64_t /*stride*/, int64_t /*depth*/) {
    return load_some(from, count);
  }

  static HWY_INLINE Vector multiply_add(Vector a, Vector b, Vector sum) { return hn::MulAdd(a, b, sum); }
};

#if HWY_TARGET <= HWY_AVX3
/// Use it only where `multiplies_bfloat16_pairs`. Highway 1.0 has no target with these two instructions.
template <>
struct Steps<BFloat16> {
  static constexpr int64_t kElements = 2;

  static HWY_INLINE Vector along(const BFloat16* from, int64_t depth) {
    return {_mm512_castsi512_ps(_mm512_maskz_loadu_epi16(first(depth), from))};
  }

  static HWY_INLINE Vector across(const BFloat16* from, int64_t count, int64_t stride, int64_t depth) {
    const auto some = static_cast<__mmask16>(first(count));
    const auto widened = [some](const BFloat16* row) HWY_ATTR {
      return hn::PromoteTo(hn::Full512<uint32_t>(), hn::Vec256<uint16_t>{_mm256_maskz_loadu_epi16(some, row)});
    };
    return hn::BitCast(kFloats,
                       depth > 1 ? hn::Or(widened(from), hn::ShiftLeft<16>(widened(from + stride))) : widened(from));
  }

  static HWY_INLINE Vector multiply_add(Vector a, Vector b, Vector sum) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
  }

  static HWY_INLINE void store_rounded(Vector values, BFloat16* to, int64_t count) {
    __m256i rounded = _mm256_undefined_si256();
    asm("vcvtneps2bf16 %1, %0" : "=v"(rounded) : "v"(values.raw));
    _mm256_mask_storeu_epi16(to, static_cast<__mmask16>(first(count)), rounded);
  }

 private:
  static HWY_INLINE __mmask32 first(int64_t count) {
    return static_cast<__mmask32>((uint64_t{1} << std::clamp<int64_t>(count, 0, 32)) - 1);
  }
};
#endif

/// The steps in a sum of `depth` elements.
template <typename T>
constexpr int64_t steps_in(int64_t depth) {
  return divide_up(depth, Steps<T>::kElements);
}

}  // namespace soybean::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
