#pragma once

namespace soybean {

enum class Precision {
  Default,  ///< As PyTorch: TF32 in convolutions only.
  Fp32,
  Tf32,
};

struct CudaSettings {
  Precision precision = Precision::Default;
  /// Picks convolution algorithms by rule, among those that always give the same bits, and not by timing.
  bool deterministic = false;
  /// How long a GPU may wait for its peers before the run is stopped.
  double timeout_seconds = 300;
};

}  // namespace soybean
