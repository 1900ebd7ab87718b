#pragma once

#include <memory>

#include "engine/device/body.h"
#include "engine/graph/op.h"

namespace soybean {

/// An op that takes over the element-wise steps that follow its first output.
class ChainHost : public Op {
 public:
  /// The kernels for the op and then `chain`, whose operands follow the op's own inputs.
  virtual std::unique_ptr<Kernel> cpu_kernel_with(const Tile& tile, const Chain& chain) const = 0;
  virtual std::unique_ptr<Kernel> cuda_kernel_with(const Tile& tile, const Chain& /*chain*/,
                                                   CudaContext& context) const {
    return Op::cuda_kernel(tile, context);
  }

  std::unique_ptr<Kernel> cpu_kernel(const Tile& tile) const final { return cpu_kernel_with(tile, {}); }
  std::unique_ptr<Kernel> cuda_kernel(const Tile& tile, CudaContext& context) const final {
    return cuda_kernel_with(tile, {}, context);
  }
  std::shared_ptr<const Op> fused_with(const std::shared_ptr<const Op>& next, size_t input) const override;

  /// `next` as a step on this op's first output, which is its input number `input`.
  virtual std::optional<ChainStep> step_of(const Op& next, size_t input) const;
};

/// An op as the one that its kernel starts with, and the steps that have been fused into that.
struct Unchained {
  const Op* host;
  Chain chain;

  explicit Unchained(const Op& op);
};

/// An op that is nothing but a step on its first input.
class SingleStep : public ChainHost, public StepOp {
 public:
  std::unique_ptr<Kernel> cpu_kernel_with(const Tile& tile, const Chain& chain) const override;
  std::unique_ptr<Kernel> cuda_kernel_with(const Tile& tile, const Chain& chain, CudaContext& context) const override;

  /// This step, and then `chain`.
  Chain before(const Chain& chain) const;
};

/// The first output of `tile` as one row, unless the chain needs to know the channels.
Grid grid_for(const Tile& tile, const Chain& chain);

/// Takes `source` through a chain into the first output, for some rows and columns of it, on the calling thread.
void apply_chain_on_cpu(const Chain& chain, const Operands& operands, const void* source, ElementType type, Grid grid,
                        Range rows, Range columns);

/// `kernel`, and then one pass that takes its first output through `chain`.
std::unique_ptr<Kernel> then_on_cpu(std::unique_ptr<Kernel> kernel, const Tile& tile, const Chain& chain);
std::unique_ptr<Kernel> then_on_gpu(std::unique_ptr<Kernel> kernel, const Tile& tile, const Chain& chain);

}  // namespace soybean
