#include "ops/conv/conv.h"

#include "engine/core/error.h"
#include "engine/core/stream.h"
#include "engine/graph/graph.h"
#include "ops/conv/conv_cudnn.h"
#include "ops/conv/winograd_plan.h"
#include "ops/kernels/epilogue.h"

namespace soybean {
namespace {

class Conv final : public EpilogueHost {
 public:
  Conv(ConvPass pass, const Windows& windows, int64_t groups) : pass_(pass), windows_(windows), groups_(groups) {}

  std::string name() const override { return by_pass<const char*>("conv", "conv dx", "conv df"); }

  Signature signature() const override {
    const char* c = groups_ > 1 ? "(groups,c)" : "c";
    const char* k = groups_ > 1 ? "(groups,k)" : "k";
    const std::string x = fmt::format("x[n,{},h,w]", c);
    const std::string f = fmt::format("f[{},c,r,s]", k);
    const std::string y = fmt::format("y[n,{},p,q]", k);
    Signature signature(by_pass(fmt::format("{}, {} -> {}", x, f, y), fmt::format("d{}, {} -> d{}", y, f, x),
                                fmt::format("d{}, {} -> d{}", y, x, f)));
    if (groups_ > 1) signature.extent("groups", groups_);
    signature.role(groups_ > 1 ? "groups" : "k", IndexRole::Channel);
    return signature.window("h", "p", windows_[0]).window("w", "q", windows_[1]).whole("r").whole("s").flops(2);
  }

  Tensors gradient(const GradientArgs& args) const override {
    const auto [x, f] = args.inputs<2>();
    Tensors gradients(2);
    if (args.wants(0)) gradients[0] = apply_op<Conv>({args.dy(), f}, ConvPass::InputGradient, windows_, groups_);
    if (args.wants(1)) gradients[1] = apply_op<Conv>({args.dy(), x}, ConvPass::FilterGradient, windows_, groups_);
    return gradients;
  }

  Work work(const Tile& tile, double flops, DeviceKind kind) const override {
    if (kind != DeviceKind::Cpu || sees_only_padding(tile) || tile.outputs[0].empty())
      return Op::work(tile, flops, kind);
    const std::optional<WinogradPlan> winograd = choose_winograd(shape(tile));
    return winograd ? winograd->work() : shape(tile).direct_work();
  }

  std::unique_ptr<Kernel> cpu_kernel(const Tile& tile) const override { return cpu_kernel_with(tile, {}); }

  std::unique_ptr<Kernel> cpu_kernel_with(const Tile& tile, Epilogue epilogue) const override {
    if (sees_only_padding(tile)) return then_epilogue(zeros(tile), tile, epilogue);
    const ConvTile conv = shape(tile);
    if (const std::optional<WinogradPlan> winograd = choose_winograd(conv)) return winograd_conv(*winograd, epilogue);
#ifdef SOYBEAN_WITH_ONEDNN
    // oneDNN's layouts pad an image's few channels to a vector, or fall back to unfolding more slowly than ours.
    if (conv.groups > 1 || conv.inputs >= 8) return then_epilogue(onednn_conv(conv), tile, epilogue);
#endif
    return unfolding_conv(conv, epilogue);
  }

#ifdef SOYBEAN_WITH_CUDA
  std::unique_ptr<Kernel> cuda_kernel(const Tile& tile, CudaContext& context) const override {
    return sees_only_padding(tile) ? zeros(tile) : cudnn_conv({shape(tile), kCudnnElementLimit}, context);
  }
#endif

 private:
  template <typename T>
  T by_pass(T forward, T input_gradient, T filter_gradient) const {
    if (pass_ == ConvPass::Forward) return forward;
    return pass_ == ConvPass::InputGradient ? input_gradient : filter_gradient;
  }

  ConvTile shape(const Tile& tile) const { return {pass_, windows_, tile}; }

  static bool sees_only_padding(const Tile& tile) { return tile.inputs[0].empty() || tile.inputs[1].empty(); }

  static std::unique_ptr<Kernel> zeros(const Tile& tile) {
    return make_kernel([count = tile.outputs[0].volume()](const KernelArgs& args) {
      args.stream->apply(BoxOp::run(args.outputs[0], count));
    });
  }

  ConvPass pass_;
  Windows windows_;
  int64_t groups_;
};

}  // namespace

Tensor conv(Tensor x, Tensor f, const Windows& windows, int64_t groups) {
  const Shape filters = f.shape();
  if (filters.size() == 4 && (filters[2] != windows[0].size || filters[3] != windows[1].size)) {
    throw InputError("conv: filters {} do not fit a window of {} x {}", to_string(filters), windows[0].size,
                     windows[1].size);
  }
  return apply_op<Conv>({x, f}, ConvPass::Forward, windows, groups);
}

}  // namespace soybean
