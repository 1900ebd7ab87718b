#pragma once

#include "engine/core/random.h"
#include "engine/device/cuda/launch.h"

namespace soybean {

/// Noise from -1 to 1, in steps of 1/64. Both bfloat16 and TF32 hold it exactly, so two right kernels differ only by
/// the order and the rounding of their sums.
struct NoiseBody {
  static constexpr bool kOneByOne = true;

  Random random;
  /// A power of two, or NaN. Any other makes noise that only float32 holds exactly.
  float scale = 1;
  /// As a TrialTile's operand has them.
  float shift = 0;
  int64_t shift_run = 0;

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    const float noise = static_cast<float>(static_cast<int>(random.bits(at.offset) % 129) - 64) / 64 * scale;
    return At::all(noise + (shift_run > 0 && at.offset / shift_run % 3 == 1 ? -shift : shift));
  }
};

/// int32 in runs, as padding and packed documents have them. The first few are zeros.
struct RunsBody {
  static constexpr bool kOneByOne = true;
  static constexpr bool kFloat32 = true;
  int seed = 0;

  template <typename At>
  SOYBEAN_PORTABLE void operator()(const At& at) const {
    at.operands.template output<int32_t>(0)[at.offset] =
        static_cast<int32_t>(at.offset % (151 + seed) / (3 * seed + 1));
  }
};

/// tested, reference -> for each row, the sums of the squares of their difference and of the reference
struct DistanceBody {
  static constexpr bool kOneByOne = true;

  struct Sum {
    float gap = 0;
    float whole = 0;

    SOYBEAN_PORTABLE Sum operator+(Sum other) const { return {gap + other.gap, whole + other.whole}; }
  };

  template <typename At>
  SOYBEAN_PORTABLE Sum operator()(const At& at) const {
    const float reference = at.load(1)[0];
    const float gap = at.load(0)[0] - reference;
    return {gap * gap, reference * reference};
  }

  template <typename At>
  SOYBEAN_PORTABLE void finish(const At& at, Sum sum) const {
    at.operands.template output<Sum>(0)[at.row] = sum;
  }
};

/// Keeps a GPU's stream busy. On the host it does nothing.
struct PauseBody {
  static constexpr bool kOneByOne = true;
  static constexpr bool kFloat32 = true;
  int64_t nanoseconds = 0;

  template <typename At>
  SOYBEAN_PORTABLE void operator()(const At& /*at*/) const {
#ifdef __CUDA_ARCH__
    // The clock runs at one to three cycles in a nanosecond.
    for (const int64_t start = clock64(); clock64() - start < 2 * nanoseconds;) __nanosleep(1000);
#endif
  }
};

SOYBEAN_ELEMENTWISE(PauseBody);
SOYBEAN_ELEMENTWISE(NoiseBody);
SOYBEAN_ELEMENTWISE(RunsBody);
SOYBEAN_ROW_REDUCTION(DistanceBody);

}  // namespace soybean
