#include "ops/lrn/lrn.h"

#include "engine/core/error.h"
#include "engine/graph/graph.h"
#include "ops/kernels/elementwise.h"
#include "ops/kernels/form.h"
#include "ops/lrn/lrn_body.h"
#include "ops/lrn/lrn_tile.h"

namespace soybean {
namespace {

class LrnGradient final : public Op {
 public:
  explicit LrnGradient(const LrnSettings& settings) : settings_(settings) {}

  std::string name() const override { return "lrn dx"; }
  Signature signature() const override {
    return Signature("x[n,d,h,w], dy[n,c,h,w] -> dx[n,d,h,w]").any_float().flops(60);
  }

  std::unique_ptr<Kernel> cpu_kernel(const Tile& tile) const override {
    return through_float32(cpu_lrn_gradient({settings_, tile.inputs[0], tile.inputs[1]}), tile, 2);
  }

  std::unique_ptr<Kernel> cuda_kernel(const Tile& tile, CudaContext& /*context*/) const override {
    return cuda_elementwise(LrnGradientBody{{settings_, tile.inputs[0], tile.inputs[1]}}, grid_of(tile.outputs[0]),
                            tile.type);
  }

 private:
  LrnSettings settings_;
};

class Lrn final : public Op, public FormedOp {
 public:
  explicit Lrn(const LrnSettings& settings) : settings_(settings) {}

  std::string name() const override { return "lrn"; }
  Form form() const override {
    return {.settings = {static_cast<double>(settings_.size), settings_.alpha, settings_.beta, settings_.k}};
  }
  Signature signature() const override {
    return Signature("x[n,d,h,w] -> y[n,c,h,w]")
        .window("d", "c", {.size = settings_.size, .padding = settings_.size / 2})
        .any_float()
        .flops(40);
  }

  Tensors gradient(const GradientArgs& args) const override {
    return {apply_op<LrnGradient>({args.inputs<1>()[0], args.dy()}, settings_)};
  }

  std::unique_ptr<Kernel> cpu_kernel(const Tile& tile) const override {
    return through_float32(cpu_lrn({settings_, tile.inputs[0], tile.outputs[0]}), tile, 1);
  }

  std::unique_ptr<Kernel> cuda_kernel(const Tile& tile, CudaContext& /*context*/) const override {
    return cuda_elementwise(LrnBody{{settings_, tile.inputs[0], tile.outputs[0]}}, grid_of(tile.outputs[0]), tile.type);
  }

 private:
  LrnSettings settings_;
};

}  // namespace

Tensor local_response_norm(Tensor x, const LrnSettings& settings) {
  // Libraries disagree on which way an even window leans.
  if (settings.size % 2 == 0) throw InputError("size must be odd, not {}", settings.size);
  return apply_op<Lrn>({x}, settings);
}

}  // namespace soybean
