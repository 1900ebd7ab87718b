#pragma once

#include <memory>

#include "engine/graph/op.h"
#include "ops/kernels/epilogue_body.h"

namespace soybean {

/// An op that is an Epilogue of its first input, so that the op before can take it over.
class EpilogueOp : public Op {
 public:
  virtual Epilogue epilogue() const = 0;

  std::unique_ptr<Kernel> cpu_kernel(const Tile& tile) const override;
  std::unique_ptr<Kernel> cuda_kernel(const Tile& tile, CudaContext& context) const override;
  std::shared_ptr<const Op> fused_with(const std::shared_ptr<const Op>& next, size_t input) const override;
};

/// An op of two inputs that takes over the EpilogueOps after it. Their extra tensor becomes its third input.
class EpilogueHost : public Op {
 public:
  /// By default, the op's own kernel and then one pass over its output.
  virtual std::unique_ptr<Kernel> cpu_kernel_with(const Tile& tile, Epilogue epilogue) const;

  std::shared_ptr<const Op> fused_with(const std::shared_ptr<const Op>& next, size_t input) const override;
};

/// A CPU kernel for `tile` followed by a pass over its output.
std::unique_ptr<Kernel> then_epilogue(std::unique_ptr<Kernel> kernel, const Tile& tile, Epilogue epilogue);

/// Whether `op` is a ReLU and nothing else, for the ops that can apply one as they write.
inline bool is_only_relu(const Op& op) {
  const auto* last = dynamic_cast<const EpilogueOp*>(&op);
  return last != nullptr && last->epilogue().relu && !last->epilogue().bias && !last->epilogue().mask;
}

/// Applies `epilogue` to `count` pixels of `channels` each, on the calling thread's threads. x may be y.
void apply_epilogue(Epilogue epilogue, const float* x, const float* extra, float* y, int64_t pixels, int64_t channels);

}  // namespace soybean
