#pragma once

#include <memory>
#include <span>

#include "engine/program/program.h"

namespace soybean {

class Device;

/// Several small tiles prepared for one launch.
class BatchKernel {
 public:
  virtual ~BatchKernel() = default;
  /// Says where each part's operands are. It may block, so no step may be under way.
  virtual void locate(std::span<const KernelArgs> parts) = 0;
  /// `pass` is in the GPU's memory.
  virtual void run(const PassState* pass, Stream& stream) = 0;
};

/// A second base class for an op on parameters or their gradients, of which several can share a launch.
class BatchOp {
 public:
  virtual ~BatchOp() = default;
  /// The ops of all parts are of this one's class, and their tiles of one type.
  virtual std::unique_ptr<BatchKernel> cuda_batch_kernel(std::span<const Compute> parts, Device& device) const = 0;
};

/// Holds back each small kernel of a BatchOp for as long as nothing depends on it, and joins those of one class and
/// lane into one instruction. A GPU spends longer starting such a kernel than running it.
void batch_small_kernels(DeviceProgram& program);

}  // namespace soybean
