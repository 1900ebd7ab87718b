#pragma once

namespace soybean {

enum class Precision {
  Default,  ///< As PyTorch: TF32 in convolutions only.
  Fp32,
  Tf32,
  Bf16,  ///< The graph is bfloat16, and what stays float32 in it is treated as by default.
};

}  // namespace soybean
