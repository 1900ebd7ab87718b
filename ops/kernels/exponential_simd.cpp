#include "ops/kernels/exponential.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/kernels/exponential_simd.cpp"
// clang-format off
#include <hwy/foreach_target.h>
#include "ops/kernels/vectors.h"
#include <hwy/contrib/math/math-inl.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace soybean::HWY_NAMESPACE {

ExponentialSum sum_exponentials(const float* values, int64_t count) {
  const auto from = [&](int64_t at) HWY_ATTR {
    return hn::IfThenElse(hn::FirstN(kFloats, std::min(count - at, kLanes)), load_some(values + at, count - at),
                          hn::Set(kFloats, -INFINITY));
  };
  Vector largest = hn::Set(kFloats, -INFINITY);
  for (int64_t at = 0; at < count; at += kLanes) largest = hn::Max(from(at), largest);
  // Highway's emulated vectors give no maximum below the lowest finite number.
  const bool is_empty = hn::AllTrue(kFloats, hn::Eq(largest, hn::Set(kFloats, -INFINITY)));
  const float most = is_empty ? -INFINITY : hn::GetLane(hn::MaxOfLanes(kFloats, largest));
  const Vector shift = hn::Set(kFloats, is_empty ? 0 : most);
  Vector sum = hn::Zero(kFloats);
  // What rounding takes from small terms that meet a large sum.
  Vector lost = hn::Zero(kFloats);
  for (int64_t at = 0; at < count; at += kLanes) {
    const Vector gap = hn::Sub(from(at), shift);
    // Highway's exp would make 0 of a NaN.
    const Vector term = hn::IfThenElse(hn::IsNaN(gap), gap, hn::Exp(kFloats, gap));
    const Vector next = hn::Add(sum, term);
    lost = hn::Add(lost, hn::Add(hn::Sub(sum, next), term));
    sum = next;
  }
  return {most, hn::GetLane(hn::SumOfLanes(kFloats, hn::Add(sum, lost)))};
}

}  // namespace soybean::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace soybean {

HWY_EXPORT(sum_exponentials);

ExponentialSum exponential_sum(const float* values, int64_t count) {
  return SOYBEAN_DISPATCH(sum_exponentials)(values, count);
}

}  // namespace soybean
#endif
