#pragma once

#include <functional>
#include <string>
#include <vector>

#include "engine/device/body.h"
#include "engine/device/cuda/cuda_context.h"

namespace soybean {

using Kernels = std::vector<std::unique_ptr<Kernel>>;

/// Another way to run a tile, which only a real GPU can show to be right.
struct FastPath {
  /// The path's name in the log, as in "cuBLASLt with a bias".
  std::string name;
  /// Builds the path's kernels, the most promising first. It throws if there are none.
  std::function<Kernels()> build;
};

/// A tile of a product or a convolution, with the element-wise steps that follow it.
struct ProductTile {
  /// All that tells its kernels from another tile's.
  std::string description;
  ElementType type = ElementType::Float32;
  /// The elements of the two inputs.
  std::array<int64_t, 2> inputs{};
  /// The output's columns are its channels.
  Grid output;
  Chain chain;
  /// Whether the libraries may round float32 inputs to TF32.
  bool allows_tf32 = false;

  struct Operand {
    int64_t elements = 0;
    ElementType type = ElementType::Float32;
  };
  /// The further operands of an op that has more, and no chain.
  std::vector<Operand> more_inputs = {};
  std::vector<Operand> more_outputs = {};
};

/// The fastest of the `plain` kernel and the `fast` paths' kernels that give its results on noise, and keep NaN as it
/// does. A deterministic run takes the first such fast kernel. A path that cannot be built, or disagrees, is dropped
/// with a log line. Equal tiles share one kernel, so a kernel may keep nothing from one run to the next.
std::unique_ptr<Kernel> choose_proven(const ProductTile& tile, FunctionRef<std::unique_ptr<Kernel>()> plain,
                                      const std::vector<FastPath>& fast, CudaContext& context);

}  // namespace soybean
