#include "ops/conv/runs.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/conv/runs_simd.cpp"
// clang-format off
#include <hwy/foreach_target.h>
#include "ops/kernels/vectors.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace soybean::HWY_NAMESPACE {

template <typename Value>
HWY_INLINE void fill_runs(Runs runs, float* to, const Value& value) {
  const int64_t whole = runs.length / kLanes * kLanes;
  const int64_t rest = runs.length - whole;
  for (int64_t i = 0; i < runs.count; ++i) {
    const int64_t place = i * runs.to_step;
    const int64_t source = i * runs.from_step;
    for (int64_t at = 0; at < whole; at += kLanes)
      hn::StoreU(value(place + at, source + at, kLanes), kFloats, to + place + at);
    if (rest > 0) store_some(value(place + whole, source + whole, rest), to + place + whole, rest);
  }
}

void copy_by_vectors(Runs runs, const float* from, float* to) {
  if (from == nullptr) return fill_runs(runs, to, [](int64_t, int64_t, int64_t) HWY_ATTR { return hn::Zero(kFloats); });
  fill_runs(runs, to, [=](int64_t, int64_t source, int64_t count) HWY_ATTR { return load_some(from + source, count); });
}

void add_by_vectors(Runs runs, const float* from, float* to) {
  fill_runs(runs, to, [=](int64_t place, int64_t source, int64_t count) HWY_ATTR {
    return hn::Add(load_some(to + place, count), load_some(from + source, count));
  });
}

}  // namespace soybean::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace soybean {

HWY_EXPORT(copy_by_vectors);
HWY_EXPORT(add_by_vectors);

void copy_runs(Runs runs, const float* from, float* to) { SOYBEAN_DISPATCH(copy_by_vectors)(runs, from, to); }
void add_runs(Runs runs, const float* from, float* to) { SOYBEAN_DISPATCH(add_by_vectors)(runs, from, to); }

}  // namespace soybean
#endif
