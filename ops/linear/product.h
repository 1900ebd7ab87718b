#pragma once

#include "engine/program/fuse.h"
#include "ops/kernels/chain.h"
#include "ops/kernels/gemm.h"

namespace soybean {

/// An op whose kernel is one matrix product of its first two inputs.
class ProductOp : public ChainHost, public JoiningOp {
 public:
  virtual Gemm gemm(const Tile& tile) const = 0;

  std::unique_ptr<Kernel> cpu_kernel_with(const Tile& tile, const Chain& chain) const final;
  std::unique_ptr<Kernel> cuda_kernel_with(const Tile& tile, const Chain& chain, CudaContext& context) const final;

  /// Joins two products that are added, if one has a much shorter sum, as LoRA's second factor does.
  std::optional<Compute> join(const Compute& earlier, const Compute& later, bool only_reader) const override;
};

}  // namespace soybean
