#pragma once

#include "engine/core/precision.h"

namespace soybean {

struct CudaSettings {
  Precision precision = Precision::Default;
  /// Picks convolution algorithms by rule, among those that always give the same bits, and not by timing.
  bool deterministic = false;
  /// How long a GPU may wait for its peers before the run is stopped.
  double timeout_seconds = 300;
  /// Whether cudnn-frontend, cuBLASLt and the replay of steps may be used.
  bool fast_paths = true;
  /// False leaves out the first two of those alone, whose kernels take seconds to compile and prove.
  bool tries_kernels = true;
};

}  // namespace soybean
