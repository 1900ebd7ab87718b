#pragma once

#include "engine/core/parallel.h"
#include "engine/core/simd.h"
#include "engine/graph/chain.h"

namespace soybean {

/// The first steps of a chain, as our own convolutions apply them while each result is in a register. They take at most
/// one tensor, the kernel's third input.
struct Epilogue {
  /// Adds extra[channel].
  bool bias = false;
  bool relu = false;
  /// ReLU's gradient: keeps only the elements where extra, of the same shape, is positive.
  bool mask = false;

  /// Removes from `chain` the steps that the result does.
  static Epilogue take_from(Chain& chain) {
    const auto take = [&](bool fits) {
      if (fits) chain = chain.without_first();
      return fits;
    };
    if (take(chain.starts_with_relu(Step::Kind::Mask))) return {false, false, true};
    const bool has_bias = take(chain.starts_with(Step::Kind::Bias));
    return {has_bias, take(chain.starts_with_relu(Step::Kind::Clip))};
  }

  /// T is a float, or a vector of those from `channel` and element `at` on.
  template <typename T>
  void apply(T& value, const float* extra, int64_t channel, int64_t at) const {
    const T zero{};
    T other{};
    if (bias || mask) load(other, extra + (bias ? channel : at));
    if (bias) value += other;
    // Written so that NaN stays NaN.
    if (relu) value = value < zero ? zero : value;
    if (mask) value = other > zero ? value : zero;
  }

  /// The same for some pixels of `channels` each, in place and on the calling thread's threads.
  void apply_to(float* y, const float* extra, Range pixels, int64_t channels) const {
    if (!bias && !relu && !mask) return;
    parallel_for(pixels.size(), channels, [&](Range part) {
      // Only a bias needs to know where a pixel starts.
      const int64_t run = bias ? channels : part.size() * channels;
      with_best_instructions([=, steps = *this] {
        for (int64_t start = (pixels.begin + part.begin) * channels; start < (pixels.begin + part.end) * channels;
             start += run) {
          for_each_lanes(run, [=]<typename T>(int64_t i) {
            T value;
            load(value, y + start + i);
            steps.apply(value, extra, i, start + i);
            store(y + start + i, value);
          });
        }
      });
    });
  }
};

}  // namespace soybean
