#include "engine/graph/graph.h"
#include "ops/kernels/arrays.h"
#include "ops/kernels/elementwise.h"
#include "ops/kernels/reduction.h"
#include "ops/pool/adaptive_pool_body.h"
#include "ops/pool/pool.h"

namespace soybean {
namespace {

/// The output's rows and columns stay whole, so splitting the input's leaves partial sums and needs no halo.
template <typename Taps>
class AdaptivePool final : public Op {
 public:
  AdaptivePool(Shape x, const std::array<int64_t, 2>& size) : x_(std::move(x)), size_(size) {}

  std::string name() const override { return kForward ? "adaptive_avg_pool" : "adaptive_avg_pool dx"; }
  Signature signature() const override {
    Signature signature(kForward ? "x[n,c,h,w] -> y[n,c,p,q]" : "dy[n,c,p,q] -> dx[n,c,h,w]");
    return signature.extent("p", size_[0])
        .extent("q", size_[1])
        .whole("p")
        .whole("q")
        .any_float()
        .flops(2 / static_cast<double>(size_[0] * size_[1]));
  }
  Tensors gradient(const GradientArgs& args) const override {
    return {apply_op<AdaptivePool<AdaptivePoolGradientTaps>>({args.dy()}, x_, size_)};
  }

  std::unique_ptr<Kernel> cpu_kernel(const Tile& tile) const override {
    const int64_t rows = grid_of(tile.outputs[0]).rows;
    const int64_t work = (tile.inputs[0].volume() + tile.outputs[0].volume()) / rows;
    auto kernel = make_kernel([rows, work, taps = taps_of(tile)](const KernelArgs& args) {
      parallel_for(rows, work, [&](Range part) {
        for (int64_t row = part.begin; row < part.end; ++row) {
          auto sum = array(args.outputs[0] + row * taps.channels, taps.channels);
          sum.setZero();
          taps(static_cast<uint32_t>(row), [&](int64_t source, float weight) {
            sum += weight * array(args.inputs[0] + source * taps.channels, taps.channels);
          });
        }
      });
    });
    return through_float32(std::move(kernel), tile, 1);
  }
  std::unique_ptr<Kernel> cuda_kernel(const Tile& tile, CudaContext& /*context*/) const override {
    // A mean over whole images has too few outputs to keep a GPU busy by themselves.
    if (kForward && size_[0] * size_[1] == 1) {
      const PlainSums mean{1 / static_cast<double>(x_[2] * x_[3]), true};
      return cuda_column_sums(mean, grid_of(tile.inputs[0]), tile.inputs[0].size(0), tile.type);
    }
    return cuda_elementwise(WeightedRowsBody<Taps>{taps_of(tile)}, grid_of(tile.outputs[0]), tile.type);
  }

 private:
  static constexpr bool kForward = std::is_same_v<Taps, AdaptivePoolTaps>;

  Taps taps_of(const Tile& tile) const {
    const Box& x = kForward ? tile.inputs[0] : tile.outputs[0];
    return {{{x_[2], size_[0], x[2].begin, x.size(2)}, {x_[3], size_[1], x[3].begin, x.size(3)}, x.size(1)}};
  }

  Shape x_;
  std::array<int64_t, 2> size_;
};

}  // namespace

Tensor adaptive_avg_pool(Tensor x, const std::array<int64_t, 2>& size) {
  const Shape shape = x.shape();
  if (shape.size() == 4 && shape[2] == size[0] && shape[3] == size[1]) return x;
  return apply_op<AdaptivePool<AdaptivePoolTaps>>({x}, shape, size);
}

}  // namespace soybean
