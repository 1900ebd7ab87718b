#pragma once

#include <array>
#include <memory>
#include <string>
#include <utility>

#include "engine/graph/kernel.h"
#include "engine/graph/signature.h"
#include "engine/graph/tensor.h"

namespace soybean {

class CudaContext;

enum class DeviceKind { Cpu, Gpu };

/// What a kernel costs: FLOPs, and bytes to or from main memory.
struct Work {
  /// Whose rate the FLOPs have. Any other has that of a large product in float32.
  enum class Kind { Other, Product, Convolution, Attention };

  double flops = 0;
  double bytes = 0;
  /// On a GPU, the most workspace that our own kernels take, where that is more than a few rows. A CPU's kernels are
  /// asked themselves.
  int64_t workspace = 0;
  Kind kind = Kind::Other;
  /// For a product of two matrices, the elements of its result.
  double outputs = 0;

  Work of_kind(Kind own, int64_t elements = 0) const {
    return {flops, bytes, workspace, own, static_cast<double>(elements)};
  }
};

/// What an op's gradient is written in terms of.
class GradientArgs {
 public:
  /// `dys` has a default tensor for each output that the loss does not depend on.
  GradientArgs(Tensors inputs, Tensors outputs, Tensors dys, std::vector<bool> wanted)
      : inputs_(std::move(inputs)), outputs_(std::move(outputs)), dys_(std::move(dys)), wanted_(std::move(wanted)) {}

  template <size_t N>
  std::array<Tensor, N> inputs() const {
    std::array<Tensor, N> result;
    for (size_t i = 0; i < N; ++i) result[i] = inputs_.at(i);
    return result;
  }
  Tensor output(size_t i = 0) const { return outputs_.at(i); }
  /// The gradient of output `i`: zeros, unless `has_dy(i)`.
  Tensor dy(size_t i = 0) const;
  /// Whether the loss depends on output `i`. It does on at least one.
  bool has_dy(size_t i) const { return i < dys_.size() && dys_[i]; }

  /// Whether anything uses the gradient of input `i`.
  bool wants(size_t i) const { return wanted_.at(i); }

 private:
  Tensors inputs_;
  Tensors outputs_;
  Tensors dys_;
  std::vector<bool> wanted_;
};

/// An operation as immutable data: what it is, not where it runs. Every worker's thread shares it.
class Op : public std::enable_shared_from_this<Op> {
 public:
  virtual ~Op() = default;

  /// Saved plans and exports know an op by its name. The engine and the planner never do.
  virtual std::string name() const = 0;
  virtual Signature signature() const = 0;

  /// Adds the ops that compute the inputs' gradients, and returns one tensor per input: a default one where there
  /// is no gradient or none is wanted, and `dy` itself where it passes through. The ops join this op's group.
  virtual Tensors gradient(const GradientArgs& args) const;

  virtual std::unique_ptr<Kernel> cpu_kernel(const Tile& tile) const = 0;
  /// An op without one cannot run on a GPU: nothing falls back to the CPU.
  virtual std::unique_ptr<Kernel> cuda_kernel(const Tile& tile, CudaContext& context) const;

  /// For the planner. By default it is the signature's `flops` for the tile, and one pass over each operand.
  virtual Work work(const Tile& tile, double flops, DeviceKind kind) const;

  /// An op that does this one and then `next`, whose input number `input` is this one's first output; or null. Its
  /// inputs are this op's and then the others of `next`, and its outputs are those of `next` and then this op's others.
  /// Only its name, work and kernels are used.
  virtual std::shared_ptr<const Op> fused_with(const std::shared_ptr<const Op>& /*next*/, size_t /*input*/) const {
    return nullptr;
  }

  /// Whether the outputs hold a discrete choice that rounding can flip, as ReLU's and max pooling's do.
  virtual bool chooses() const { return false; }
  /// Changes `own`'s outputs, which the CPU kernel has just written, to make the choices of the outputs `other`
  /// wherever its own won by less than `margin`.
  virtual void adopt_choices(const Tile& /*tile*/, const KernelArgs& /*own*/,
                             const std::vector<std::vector<float>>& /*other*/, float /*margin*/) const {}
};

/// Wraps a callable `(const KernelArgs&)` as a kernel.
template <typename Body>
std::unique_ptr<Kernel> make_kernel(Body body, int64_t workspace_bytes = 0) {
  class BodyKernel final : public Kernel {
   public:
    BodyKernel(Body callable, int64_t bytes) : body_(std::move(callable)), bytes_(bytes) {}
    int64_t workspace_bytes() const override { return bytes_; }
    void run(const KernelArgs& args) override { body_(args); }

   private:
    Body body_;
    int64_t bytes_;
  };
  return std::make_unique<BodyKernel>(std::move(body), workspace_bytes);
}

}  // namespace soybean
