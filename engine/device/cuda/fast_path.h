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

/// What kernels of a tile are tried on.
struct TrialTile {
  struct Operand {
    int64_t elements = 0;
    /// Noise for a floating type, and short runs of small numbers for int32.
    ElementType type = ElementType::Float32;
    /// The largest noise: a power of two, unless only float32 is to hold it exactly.
    float scale = 1;
    /// What is added to the noise. With a `shift_run`, it is taken away from every third run of so many elements, from
    /// the second on.
    float shift = 0;
    int64_t shift_run = 0;
  };

  /// For the log.
  std::string description;
  ElementType type = ElementType::Float32;
  /// With the two above, all that tells its kernels from another tile's.
  std::string variant = {};
  std::vector<Operand> inputs = {};
  std::vector<Operand> outputs = {};
  /// Whether the libraries may round float32 inputs to TF32.
  bool allows_tf32 = false;
  /// Other values for the inputs, if any, on which a kernel's results must be finite wherever the plain one's are.
  std::vector<Operand> extreme_inputs = {};

  /// A product or a convolution of two inputs of so many elements, with the element-wise steps that follow it. The
  /// output's columns are its channels.
  static TrialTile of_product(std::string description, ElementType type, std::array<int64_t, 2> inputs, Grid output,
                              const Chain& chain, bool allows_tf32);

  std::string key() const { return description + ", " + name_of(type) + variant; }
};

using MakePlain = FunctionRef<std::unique_ptr<Kernel>()>;

/// The fastest of the `plain` kernel and the `fast` paths' kernels that give its results on noise, and keep NaN as it
/// does. A deterministic run takes the first such fast kernel. A path that cannot be built, or disagrees, is dropped
/// with a log line. Equal tiles share one kernel, so a kernel may keep nothing from one run to the next.
const ProvenKernel& prove(const TrialTile& tile, MakePlain plain, const std::vector<FastPath>& fast,
                          CudaContext& context);

/// As `prove` for a tile that has no plain kernel: the fast paths are held against a kernel of the CPU's, which is
/// slow. The kernel is null if none of them passes.
const ProvenKernel& prove_against_cpu(const TrialTile& tile, MakePlain on_cpu, const std::vector<FastPath>& fast,
                                      CudaContext& context);

}  // namespace soybean
