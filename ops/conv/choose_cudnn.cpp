#include "engine/core/error.h"
#include "engine/core/log.h"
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

/// Fewer images need less workspace, and have other algorithms.
std::unique_ptr<Kernel> plain_conv(const ConvTile& conv, CudaContext& context) {
  for (ConvPieces pieces(conv, kCudnnElementLimit);; pieces.batch = pieces.batch > 32 ? pieces.batch / 32 * 8 : 1) {
    try {
      return cudnn_conv(pieces, context);
    } catch (const std::runtime_error& error) {
      cudaGetLastError();
      if (pieces.batch == 1) throw;
      if (context.settings().tries_kernels && context.notices().is_news("smaller convolutions"))
        log_info(fmt::format("Trying {} on fewer images at a time, since: {}", describe(conv), error.what()));
    }
  }
}

}  // namespace

std::unique_ptr<Kernel> gpu_conv(const ConvTile& conv, const Tile& tile, const Chain& chain, MakePlain on_cpu,
                                 CudaContext& context) {
  std::vector<FastPath> fast;
#ifdef SOYBEAN_WITH_CUDNN_FRONTEND
  const CudnnTarget target = CudnnTarget::of(context);
  // An engine with an epilogue is compiled when it is built, so fewer of those are tried.
  const auto fused = [&] { return conv_graph(conv, chain, target)->kernels(context, 2); };
  const auto unfused = [&] {
    Kernels kernels = conv_graph(conv, {}, target)->kernels(context, 4);
    for (std::unique_ptr<Kernel>& kernel : kernels) kernel = then_on_gpu(std::move(kernel), tile, chain);
    return kernels;
  };
  if (!chain.empty()) fast.push_back({"cudnn-frontend with an epilogue", fused});
  fast.push_back({"cudnn-frontend", unfused});
#endif
  const TrialTile trial =
      TrialTile::of_product(describe(conv), tile.type, {tile.inputs[0].volume(), tile.inputs[1].volume()},
                            grid_of(tile.outputs[0]), chain, context.settings().precision != Precision::Fp32);
  bool is_refused = false;
  const auto plain = [&] {
    is_refused = true;
    std::unique_ptr<Kernel> kernel = plain_conv(conv, context);
    is_refused = false;
    return then_on_gpu(std::move(kernel), tile, chain);
  };
  try {
    return prove(trial, plain, fast, context).share();
  } catch (const std::runtime_error&) {
    if (!is_refused || !prove_against_cpu(trial, on_cpu, fast, context).kernel) throw;
    return context.proven().at(trial.key()).share();
  }
}

}  // namespace soybean
