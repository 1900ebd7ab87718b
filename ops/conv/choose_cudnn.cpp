#include "engine/device/grids.h"
#include "ops/conv/conv_cudnn.h"
#include "ops/conv/conv_frontend.h"
#include "ops/kernels/chain.h"

namespace soybean {
namespace {

std::string describe(const ConvTile& conv) {
  const auto axis = [](const Sliding& s) {
    return fmt::format("{} to {} by {}/{}/{}/{}", s.inputs, s.outputs, s.size, s.stride, s.lead, s.dilation);
  };
  const char* pass = conv.pass == ConvPass::Forward         ? "conv"
                     : conv.pass == ConvPass::InputGradient ? "conv dx"
                                                            : "conv df";
  return fmt::format("{} of {} images and {} x ({} to {}) channels (rows {}, columns {})", pass, conv.batch,
                     conv.groups, conv.inputs, conv.outputs, axis(conv.rows), axis(conv.columns));
}

}  // namespace

std::unique_ptr<Kernel> gpu_conv(const ConvTile& conv, const Tile& tile, const Chain& chain, CudaContext& context) {
  std::vector<FastPath> fast;
#ifdef SOYBEAN_WITH_CUDNN_FRONTEND
  if (!chain.empty())
    fast.push_back({"cudnn-frontend with an epilogue", [&] { return ConvGraph(conv, chain).kernels(context); }});
  const auto unfused = [&] {
    Kernels kernels = ConvGraph(conv, {}).kernels(context);
    for (std::unique_ptr<Kernel>& kernel : kernels) kernel = then_on_gpu(std::move(kernel), tile, chain);
    return kernels;
  };
  fast.push_back({"cudnn-frontend", unfused});
#endif
  const ProductTile product{describe(conv),           tile.type, {tile.inputs[0].volume(), tile.inputs[1].volume()},
                            grid_of(tile.outputs[0]), chain,     context.settings().precision != Precision::Fp32};
  return choose_proven(
      product,
      [&] {
        return then_on_gpu(cudnn_conv({conv, kCudnnElementLimit}, context), tile, chain);
      },
      fast, context);
}

}  // namespace soybean
