#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "engine/program/program.h"

namespace soybean {

/// Several kernels as one, for a JoiningOp (engine/program/fuse.h). Its inputs are those of the parts that no part
/// writes, in order and once each, and its outputs are those of the last part and then of the ones before. By default
/// it runs the parts in turn.
class JoinedOp : public Op {
 public:
  explicit JoinedOp(std::vector<Compute> parts);

  /// The kernel that runs this op, or nothing if it has too many operands.
  std::optional<Compute> kernel() const;
  const std::vector<Compute>& parts() const { return parts_; }

  /// Where a part's operands are among the whole kernel's.
  class Wiring {
   public:
    Wiring(const Compute& part, const Compute& whole);
    Operands operator()(const Operands& whole) const;

   private:
    /// The whole's outputs are numbered on from kMaxOperands.
    std::vector<int> inputs_;
    std::vector<int> outputs_;
  };
  Wiring wiring(size_t part) const { return {parts_[part], whole_}; }

  std::string name() const override;
  Signature signature() const override { return parts_.back().op->signature(); }
  Work work(const Tile& tile, double flops, DeviceKind kind) const override;
  std::unique_ptr<Kernel> cpu_kernel(const Tile& tile) const override;
  std::unique_ptr<Kernel> cuda_kernel(const Tile& tile, CudaContext& context) const override;

 private:
  std::unique_ptr<Kernel> in_turn(const std::function<std::unique_ptr<Kernel>(const Compute&)>& make) const;

  std::vector<Compute> parts_;
  /// With no op. Its addresses, and those of the parts, tell only which operands are the same.
  Compute whole_;
};

}  // namespace soybean
