#include "ops/linear/product_update.h"

#include <map>

#include "engine/core/function_ref.h"
#include "engine/device/device.h"

namespace soybean {
namespace {

/// In elements. A GPU needs larger products to keep all of it busy.
constexpr int64_t kCpuBlock = int64_t{1} << 20U;
constexpr int64_t kGpuBlock = int64_t{1} << 23U;
/// Each row of a strip is a call of the update, which fewer columns would not repay.
constexpr int64_t kShortestStrip = 256;

/// The kernels for a block of some number of rows.
struct BlockKernels {
  std::shared_ptr<Kernel> product;
  std::shared_ptr<Kernel> update;
};

class ProductWithUpdate final : public Op {
 public:
  ProductWithUpdate(std::shared_ptr<const Op> product, std::shared_ptr<const Op> update)
      : product_(std::move(product)), update_(std::move(update)) {}

  std::string name() const override { return product_->name() + " + " + update_->name(); }
  Signature signature() const override { return product_->signature(); }

  /// What it updates is float32, whatever the product's type.
  Work work(const Tile& tile, double flops, DeviceKind /*kind*/) const override {
    const int64_t outputs = tile.outputs[0].volume();
    const int64_t factors = (tile.inputs[0].volume() + tile.inputs[1].volume()) * element_bytes(tile.type);
    const int64_t updated = (std::ssize(tile.inputs) - 2 + std::ssize(tile.outputs)) * outputs * kElementBytes;
    return Work{flops, static_cast<double>(factors + updated)}.of_kind(Work::Kind::Product, outputs);
  }

  std::unique_ptr<Kernel> cpu_kernel(const Tile& tile) const override {
    const Gemm whole = product_of(tile);
    if (tile.type == ElementType::Float32 && whole.k <= kThinRows && whole.n >= kShortestStrip) return by_strips(tile);
    return by_blocks(tile, kCpuBlock, [&](const Gemm& gemm, const Tile& block) {
      return BlockKernels{cpu_gemm_kernel(gemm), update_->cpu_kernel(block)};
    });
  }

#ifdef SOYBEAN_WITH_CUDA
  std::unique_ptr<Kernel> cuda_kernel(const Tile& tile, CudaContext& context) const override {
    return by_blocks(tile, kGpuBlock, [&](const Gemm& gemm, const Tile& block) {
      return BlockKernels{cublas_gemm(gemm, {}, context), update_->cuda_kernel(block, context)};
    });
  }
#endif

 private:
  static Gemm product_of(const Tile& tile) {
    return Gemm::dense(tile.outputs[0].size(0), tile.outputs[0].size(1),
                       tile.inputs[0].volume() / tile.outputs[0].size(0), true, false, tile.type);
  }

  static int states_of(const Tile& tile) { return static_cast<int>(tile.inputs.size()) - 3; }

  static Tile update_of(const Tile& tile, int64_t rows, int64_t columns) {
    const Box box(Shape{rows, columns});
    const int inputs = states_of(tile) + 2;
    return {std::vector(inputs, box), std::vector(tile.outputs.size(), box), std::vector(inputs, box.shape()),
            tile.type};
  }

  /// The update's, for the weights from `first` on.
  static KernelArgs update_args(KernelArgs args, int states, int64_t first, const float* gradient) {
    for (int i = 0; i <= states; ++i) args.inputs[i == 0 ? 0 : i + 1] = args.outputs[i] += first;
    args.inputs[1] = gradient;
    return args;
  }

  std::unique_ptr<Kernel> by_strips(const Tile& tile) const {
    const Gemm gemm = product_of(tile);
    const std::shared_ptr<Kernel> full = update_->cpu_kernel(update_of(tile, 1, kStripColumns));
    const std::shared_ptr<Kernel> last = update_->cpu_kernel(update_of(tile, 1, (gemm.n - 1) % kStripColumns + 1));
    return make_kernel([=, states = states_of(tile)](const KernelArgs& args) {
      const auto take = [&](int64_t row, Range columns, const float* gradient) {
        (columns.end < gemm.n ? full : last)->run(update_args(args, states, row * gemm.n + columns.begin, gradient));
      };
      cpu_gemm_by_strips(gemm, args.inputs[0], args.inputs[1], {std::span(args.outputs).first(states + 1), take});
    });
  }

  static std::unique_ptr<Kernel> by_blocks(const Tile& tile, int64_t elements,
                                           FunctionRef<BlockKernels(const Gemm&, const Tile&)> make) {
    const Gemm whole = product_of(tile);
    // Each block packs all of x again, so it must not be small beside that. With a tiny batch there is too little
    // arithmetic for packing to matter, and staying in the cache counts for more.
    const int64_t least_rows = std::max({elements / whole.n, 2 * whole.k, int64_t{whole.k < 16 ? 48 : 288}});
    const int64_t blocks = std::max<int64_t>(whole.m / least_rows, 1);
    // Multiples of eight rows keep every block aligned to 16 bytes, which tensor cores need for their best speed.
    const int64_t most_rows = std::min(whole.m, round_up(divide_up(whole.m, blocks), 8));
    // A last output may be the weights as bfloat16.
    const int states = states_of(tile);
    const bool narrows = std::ssize(tile.outputs) > states + 1;
    std::map<int64_t, BlockKernels> kernels;
    int64_t workspace = 0;
    for (const int64_t rows : {most_rows, whole.m % most_rows}) {
      if (rows == 0) continue;
      Gemm gemm = whole;
      gemm.m = rows;
      kernels[rows] = make(gemm, update_of(tile, rows, whole.n));
      workspace =
          std::max({workspace, kernels[rows].product->workspace_bytes(), kernels[rows].update->workspace_bytes()});
    }

    const int64_t gradient_bytes = round_up(most_rows * whole.n * kElementBytes, kAlignment);
    const auto body = [=](const KernelArgs& args) {
      for (int64_t first = 0; first < whole.m; first += most_rows) {
        const Range rows = {first, std::min(first + most_rows, whole.m)};
        const BlockKernels& block = kernels.at(rows.size());
        auto* gradient = reinterpret_cast<float*>(args.workspace);
        KernelArgs part = args;
        part.inputs[0] = (args.input(0, whole.type) + rows.begin).as<float>();
        part.workspace += gradient_bytes;
        part.outputs[0] = gradient;
        block.product->run(part);
        part.outputs[0] = args.outputs[0];
        part = update_args(part, states, rows.begin * whole.n, gradient);
        if (narrows)
          part.outputs[states + 1] = (args.output(states + 1, whole.type) + rows.begin * whole.n).as<float>();
        block.update->run(part);
      }
    };
    return make_kernel(body, gradient_bytes + workspace);
  }

  std::shared_ptr<const Op> product_;
  std::shared_ptr<const Op> update_;
};

}  // namespace

std::shared_ptr<const Op> product_with_update(std::shared_ptr<const Op> product, std::shared_ptr<const Op> update) {
  return std::make_shared<ProductWithUpdate>(std::move(product), std::move(update));
}

}  // namespace soybean
