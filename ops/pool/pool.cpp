#include "ops/pool/pool.h"

#include "engine/core/error.h"
#include "engine/graph/graph.h"
#include "ops/kernels/elementwise.h"
#include "ops/kernels/form.h"
#include "ops/pool/pool_body.h"
#include "ops/pool/pool_tile.h"

namespace soybean {
namespace {

class PoolBase : public ChainHost {
 public:
  PoolBase(PoolKind kind, const Windows& windows, Shape x, bool count_padding)
      : kind_(kind), windows_(windows), x_(std::move(x)), count_padding_(count_padding) {}

  std::string name() const override { return is_max() ? "max_pool" : "avg_pool"; }

 protected:
  bool is_max() const { return kind_ == PoolKind::Max; }
  double window_area() const { return static_cast<double>(windows_[0].size * windows_[1].size); }

  /// A choice is a position in the window, and bfloat16 holds the whole numbers up to 256.
  Signature with_marks(Signature signature) const {
    if (!is_max() || window_area() <= 256) signature.any_float();
    return signature.flops(window_area());
  }

  PoolKind kind_;
  Windows windows_;
  Shape x_;
  bool count_padding_;
};

class PoolGradient final : public PoolBase {
 public:
  using PoolBase::PoolBase;

  std::string name() const override { return PoolBase::name() + " dx"; }
  Signature signature() const override {
    return with_marks(
        Signature(is_max() ? "dy[n,c,p,q], choice[n,c,p,q] -> dx[n,c,h,w]" : "dy[n,c,p,q] -> dx[n,c,h,w]"));
  }

  std::unique_ptr<Kernel> cpu_kernel_with(const Tile& tile, const Chain& chain) const override {
    return then_on_cpu(through_float32(cpu_pool_gradient(kind_, shape(tile)), tile, is_max() ? 2 : 1), tile, chain);
  }

  std::unique_ptr<Kernel> cuda_kernel_with(const Tile& tile, const Chain& chain,
                                           CudaContext& /*context*/) const override {
    return cuda_elementwise(PoolGradientBody{kind_, shape(tile)}, grid_of(tile.outputs[0]), tile.type, chain);
  }

 private:
  PoolTile shape(const Tile& tile) const { return {windows_, tile.outputs[0], tile.inputs[0], x_, count_padding_}; }
};

class Pool final : public PoolBase, public FormedOp {
 public:
  using PoolBase::PoolBase;

  Form form() const override { return {.settings = {count_padding_ ? 1.0 : 0.0}, .windows = windows_}; }
  Signature signature() const override {
    return with_marks(Signature(is_max() ? "x[n,c,h,w] -> y[n,c,p,q], choice[n,c,p,q]" : "x[n,c,h,w] -> y[n,c,p,q]")
                          .window("h", "p", windows_[0])
                          .window("w", "q", windows_[1]));
  }

  Tensors gradient(const GradientArgs& args) const override {
    return {apply_op<PoolGradient>(is_max() ? Tensors{args.dy(), args.output(1)} : Tensors{args.dy()}, kind_, windows_,
                                   x_, count_padding_)};
  }

  std::unique_ptr<Kernel> cpu_kernel_with(const Tile& tile, const Chain& chain) const override {
    return then_on_cpu(through_float32(cpu_pool(kind_, shape(tile)), tile, 1, tile.outputs.size()), tile, chain);
  }

  std::unique_ptr<Kernel> cuda_kernel_with(const Tile& tile, const Chain& chain,
                                           CudaContext& /*context*/) const override {
    return cuda_elementwise(PoolBody{kind_, shape(tile)}, grid_of(tile.outputs[0]), tile.type, chain);
  }

  bool chooses() const override { return is_max(); }

  void adopt_choices(const Tile& tile, const KernelArgs& own, const std::vector<std::vector<float>>& other,
                     float margin) const override {
    const PoolTile pool = shape(tile);
    const PixelFinder pixels(pool.rows.outputs, pool.columns.outputs);
    for (int64_t i = 0, count = tile.outputs[0].volume(); i < count; ++i) {
      if (own.outputs[1][i] == other[1][i]) continue;
      const Pixel y = pixels.of(static_cast<uint32_t>(i / pool.channels));
      const auto adopt = [&](float choice, int64_t at) {
        const float value = own.inputs[0][at + i % pool.channels];
        if (choice != other[1][i] || own.outputs[0][i] - value >= margin) return;
        own.outputs[0][i] = value;
        own.outputs[1][i] = choice;
      };
      pool.for_each_in_window(y.n, y.row, y.column, adopt);
    }
  }

 private:
  PoolTile shape(const Tile& tile) const { return {windows_, tile.inputs[0], tile.outputs[0], x_, count_padding_}; }
};

Tensor pool(PoolKind kind, Tensor x, const Windows& windows, bool count_padding) {
  for (const Window& window : windows) {
    if (window.dilation != 1) throw InputError("a pool takes no dilation, but has {}", window.dilation);
    if (2 * window.padding > window.size) {
      throw InputError("padding {} is more than half of kernel {}", window.padding, window.size);
    }
    if (window.padding_after() >= window.size) {
      throw InputError("padding {} is not less than kernel {}", window.padding_after(), window.size);
    }
  }
  return apply_op<Pool>({x}, kind, windows, x.shape(), count_padding);
}

}  // namespace

Tensor max_pool(Tensor x, const Windows& windows) { return pool(PoolKind::Max, x, windows, true); }
Tensor avg_pool(Tensor x, const Windows& windows, bool count_padding) {
  return pool(PoolKind::Average, x, windows, count_padding);
}

}  // namespace soybean
