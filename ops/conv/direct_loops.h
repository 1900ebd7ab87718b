// The inner loops of a direct convolution, which keep a vector of the target's channels in each register. As vectors.h,
// it is read once for each instruction set.

#if defined(SOYBEAN_OPS_CONV_DIRECT_LOOPS_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SOYBEAN_OPS_CONV_DIRECT_LOOPS_H
#undef SOYBEAN_OPS_CONV_DIRECT_LOOPS_H
#else
#define SOYBEAN_OPS_CONV_DIRECT_LOOPS_H
#endif

#include <span>

#include "ops/kernels/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace soybean::HWY_NAMESPACE {

/// The sums that the registers hold: of neighbouring pixels, or for the filters' gradient, of taps.
inline constexpr int kMostPixels = 8;
inline constexpr int kTapsAtOnce = 9;

/// One position in the window: where the first pixel reads for it, and its weights or their gradient.
struct Tap {
  const float* source;
  float* weights;
};

/// The source's channels that one vector of the target's reads: those of all the groups that it touches. Each has a
/// vector among a tap's weights, from `weights` on, with zeros in the other groups' lanes.
struct Stretch {
  Range channels;
  int64_t weights;
};

/// The next rows of the source, and of the target or of dy.
using RowsAhead = std::array<Prefetcher, 2>;

/// Some neighbouring pixels of the target, or of dy.
struct Run {
  std::span<const Tap> taps;
  /// One stretch for each vector. A depthwise convolution needs none, since each lane reads its own channel.
  const Stretch* stretches;
  /// The run's offset from the taps' first pixel, and the steps from each pixel to the next.
  int64_t source_start;
  int64_t source_step;
  int64_t target_step;
  int64_t channels;

  template <bool IsDepthwise>
  HWY_INLINE Stretch stretch(int64_t channel) const {
    return IsDepthwise ? Stretch{{channel, channel + 1}, channel} : stretches[channel / kLanes];
  }
};

template <bool IsDepthwise>
HWY_INLINE Vector read_source(const float* at) {
  return IsDepthwise ? hn::LoadU(kFloats, at) : hn::Set(kFloats, *at);
}

template <bool IsDepthwise, int Pixels>
HWY_NOINLINE void weigh_pixels(const Run& given, float* target, RowsAhead& prefetchers) {
  const Run run = given;
  RowsAhead ahead = prefetchers;
  for (int64_t c = 0; c < run.channels; c += kLanes) {
    const Stretch stretch = run.stretch<IsDepthwise>(c);
    Registers<Vector, Pixels> sums;
    for (Vector& sum : sums) sum = hn::Zero(kFloats);
    for (const Tap& tap : run.taps) {
      if (IsDepthwise) {
        for (Prefetcher& rows : ahead) rows.next();
      }
      const float* weights = tap.weights + stretch.weights;
      const float* source = tap.source + run.source_start + stretch.channels.begin;
      int64_t left = stretch.channels.size();
      do {
        const Vector weight = hn::LoadU(kFloats, weights);
#pragma GCC unroll 8
        for (int i = 0; i < Pixels; ++i)
          sums[i] = hn::MulAdd(weight, read_source<IsDepthwise>(source + i * run.source_step), sums[i]);
        weights += kLanes;
        ++source;
      } while (--left > 0);
    }
#pragma GCC unroll 8
    for (int i = 0; i < Pixels; ++i) store_some(sums[i], target + i * run.target_step + c, run.channels - c);
    // With a stride, a pixel's taps are too few to fetch it in.
    for (int i = 0; i < Pixels; ++i) {
      for (Prefetcher& rows : ahead) rows.next();
    }
  }
  prefetchers = ahead;
}

/// Adds to the weights of kTapsAtOnce taps their products with some pixels of dy.
template <bool IsDepthwise>
HWY_NOINLINE void add_tap_gradients(const Run& given, const float* dy, int64_t pixels, RowsAhead& prefetchers) {
  const Run run = given;
  RowsAhead ahead = prefetchers;
  for_each_vector(run.channels, [&](int64_t c, auto count) HWY_ATTR {
    const Stretch stretch = run.stretch<IsDepthwise>(c);
    for (int64_t channel = 0; channel < stretch.channels.size(); ++channel) {
      Registers<Vector, kTapsAtOnce> sums;
      for (Vector& sum : sums) sum = hn::Zero(kFloats);
      const auto add_pixels = [&](auto fetches) HWY_ATTR {
        int64_t at = run.source_start + stretch.channels.begin + channel;
        for (int64_t pixel = 0; pixel < pixels; ++pixel, at += run.source_step) {
          if constexpr (fetches) {
            for (Prefetcher& rows : ahead) rows.next();
          }
          const Vector gradient = load_some(dy + pixel * run.target_step + c, count);
#pragma GCC unroll 9
          for (int i = 0; i < kTapsAtOnce; ++i)
            sums[i] = hn::MulAdd(gradient, read_source<IsDepthwise>(run.taps[i].source + at), sums[i]);
        }
      };
      channel == 0 ? add_pixels(std::true_type()) : add_pixels(std::false_type());
#pragma GCC unroll 9
      for (int i = 0; i < kTapsAtOnce; ++i) {
        float* weights = run.taps[i].weights + stretch.weights + channel * kLanes;
        hn::StoreU(hn::Add(sums[i], hn::LoadU(kFloats, weights)), kFloats, weights);
      }
    }
  });
  prefetchers = ahead;
}

}  // namespace soybean::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
