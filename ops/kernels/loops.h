#pragma once

#include <functional>
#include <memory>
#include <string>

#include "engine/core/alignment.h"
#include "engine/graph/graph.h"
#include "ops/kernels/elementwise.h"
#include "ops/kernels/form.h"
#include "ops/kernels/gemm.h"
#include "ops/kernels/reduction.h"

namespace soybean {

/// The loops and products of one device, so that an op writes its kernel once for both kinds.
class Loops {
 public:
  /// The loops of `gpu`, which must outlive the kernels, or else of the CPU.
  explicit Loops(CudaContext* gpu = nullptr) : gpu_(gpu) {}

  CudaContext* gpu() const { return gpu_; }

  // These run at once, as steps of a kernel, on `operands` in place of the kernel's own. Their bodies have no
  // coefficients.

  template <typename Body>
  void run_elementwise(const Body& body, Grid grid, ElementType type, const Operands& operands,
                       const KernelArgs& args) const {
    static_assert(coefficient_count<Body>() == 0);
    if (gpu_ == nullptr) return run_elementwise_on_cpu(body, grid, type, {}, with(operands, args));
    launch_elementwise(body, Launch{grid, type, operands, args.stream, args.on_device});
  }

  template <typename Body>
  void run_row_reduction(const Body& body, Grid grid, ElementType type, const Operands& operands,
                         const KernelArgs& args) const {
    if (gpu_ == nullptr) return run_row_reduction_on_cpu(body, grid, type, operands);
    launch_row_reduction(body, Launch{grid, type, operands, args.stream}, grid.elements());
  }

  /// The CPU takes only float32.
  void run_product(const Gemm& gemm, const float* a, const float* b, float* c) const;

  // These make a kernel.

  template <typename Body>
  std::unique_ptr<Kernel> elementwise(const Body& body, Grid grid, ElementType type) const {
    return make_kernel([=, *this](const KernelArgs& args) { run_elementwise(body, grid, type, args, args); });
  }

  template <typename Body>
  std::unique_ptr<Kernel> row_reduction(const Body& body, Grid grid, ElementType type) const {
    return make_kernel([=, *this](const KernelArgs& args) { run_row_reduction(body, grid, type, args, args); });
  }

  template <typename Body>
  std::unique_ptr<Kernel> column_sums(const Body& body, Grid grid, int64_t sets, ElementType type) const {
    return gpu_ != nullptr ? cuda_column_sums(body, grid, sets, type) : cpu_column_sums(body, grid, sets, type);
  }

  /// One product, of either type.
  std::unique_ptr<Kernel> product(const Gemm& gemm) const;

  static KernelArgs with(const Operands& operands, KernelArgs args) {
    static_cast<Operands&>(args) = operands;
    return args;
  }

 private:
  CudaContext* gpu_;
};

/// Shares a kernel's workspace among its buffers.
class WorkspaceLayout {
 public:
  struct Region {
    int64_t offset = 0;
    float* in(const KernelArgs& args) const { return reinterpret_cast<float*>(args.workspace + offset); }
  };

  /// The first bytes are for a kernel that this one calls.
  explicit WorkspaceLayout(int64_t inner_bytes = 0) : bytes_(round_up(inner_bytes, kAlignment)) {}

  Region add(int64_t elements, ElementType type = ElementType::Float32) {
    return {std::exchange(bytes_, bytes_ + round_up(elements * element_bytes(type), kAlignment))};
  }

  int64_t bytes() const { return bytes_; }

 private:
  int64_t bytes_;
};

using MakeKernel = std::function<std::unique_ptr<Kernel>(const Tile& tile, Loops loops)>;

/// Kernels of one body, whose columns are the innermost dimension of the first input.
template <typename Body>
MakeKernel by_rows(const Body& body) {
  return
      [body](const Tile& tile, Loops loops) { return loops.row_reduction(body, grid_of(tile.inputs[0]), tile.type); };
}

template <typename Body>
MakeKernel by_elements(const Body& body) {
  return [body](const Tile& tile, Loops loops) { return loops.elementwise(body, grid_of(tile.inputs[0]), tile.type); };
}

/// An op's gradient, as Op::gradient gives it. An empty function means that the op has none.
using MakeGradient = std::function<Tensors(const GradientArgs& args)>;

/// An op that is given as functions.
class OpOfFunctions : public Op, public FormedOp {
 public:
  OpOfFunctions(std::string name, Signature signature, MakeKernel kernel, MakeGradient gradient, Form form)
      : name_(std::move(name)),
        signature_(std::move(signature)),
        kernel_(std::move(kernel)),
        gradient_(std::move(gradient)),
        form_(std::move(form)) {}

  std::string name() const override { return name_; }
  Signature signature() const override { return signature_; }
  Form form() const override { return form_; }
  Tensors gradient(const GradientArgs& args) const override { return gradient_ ? gradient_(args) : Op::gradient(args); }

  Work work(const Tile& tile, double flops, DeviceKind kind) const override {
    if (!kernel_) return {};
    return Op::work(tile, flops, kind).of_kind(signature_.is_product() ? Work::Kind::Product : Work::Kind::Other);
  }

  std::unique_ptr<Kernel> cpu_kernel(const Tile& tile) const override { return kernel_(tile, Loops()); }
  std::unique_ptr<Kernel> cuda_kernel(const Tile& tile, CudaContext& context) const override {
    return kernel_(tile, Loops(&context));
  }

 private:
  std::string name_;
  Signature signature_;
  MakeKernel kernel_;
  MakeGradient gradient_;
  Form form_;
};

/// Adds a node for such an op, and returns its outputs. An alias needs no `kernel`.
Tensors apply_loops(std::string name, const Signature& signature, const Tensors& inputs, MakeKernel kernel,
                    MakeGradient gradient = {}, Form form = {});

}  // namespace soybean
