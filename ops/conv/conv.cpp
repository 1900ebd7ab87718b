#include "ops/conv/conv.h"

#include "engine/core/error.h"
#include "engine/core/stream.h"
#include "engine/graph/graph.h"
#include "ops/conv/conv_cudnn.h"
#include "ops/conv/winograd_plan.h"
#include "ops/kernels/chain.h"
#include "ops/kernels/cpu_loops.h"
#include "ops/kernels/form.h"
#include "ops/kernels/gemm.h"
#include "ops/view/view.h"

namespace soybean {
namespace {

class Conv final : public ChainHost, public FormedOp, public ConvOp {
 public:
  /// `image` is the size of x, for a pass that is given nothing that shows it.
  Conv(ConvPass pass, const Windows& windows, int64_t groups, std::array<int64_t, 2> image = {})
      : pass_(pass), windows_(windows), groups_(groups), image_(image) {}

  std::string name() const override {
    return is_transposed() ? "conv_transpose" : by_pass<const char*>("conv", "conv dx", "conv df");
  }

  Form form() const override { return {.settings = {static_cast<double>(groups_)}, .windows = windows_}; }
  Signature signature() const override {
    const char* c = groups_ > 1 ? "(groups,c)" : "c";
    const char* k = groups_ > 1 ? "(groups,k)" : "k";
    const std::string x = fmt::format("x[n,{},h,w]", c);
    const std::string f = fmt::format("f[{},c,r,s]", k);
    const std::string y = fmt::format("y[n,{},p,q]", k);
    Signature signature(by_pass(fmt::format("{}, {} -> {}", x, f, y), fmt::format("d{}, {} -> d{}", y, f, x),
                                fmt::format("d{}, {} -> d{}", y, x, f)));
    if (groups_ > 1) signature.extent("groups", groups_);
    if (is_transposed()) signature.extent("h", image_[0]).extent("w", image_[1]);
    signature.role(groups_ > 1 ? "groups" : is_transposed() ? "c" : "k", IndexRole::Channel);
    return signature.window("h", "p", windows_[0])
        .window("w", "q", windows_[1])
        .whole("r")
        .whole("s")
        .flops(2)
        .product();
  }

  Tensors gradient(const GradientArgs& args) const override {
    const auto [x, f] = args.inputs<2>();
    Tensors gradients(2);
    const ConvPass back = is_transposed() ? ConvPass::Forward : ConvPass::InputGradient;
    const Tensors both = is_transposed() ? Tensors{x, args.dy()} : Tensors{args.dy(), x};
    if (args.wants(0)) gradients[0] = apply_op<Conv>({args.dy(), f}, back, windows_, groups_);
    if (args.wants(1)) gradients[1] = apply_op<Conv>(both, ConvPass::FilterGradient, windows_, groups_);
    return gradients;
  }

  Work work(const Tile& tile, double flops, DeviceKind kind) const override {
    if (kind != DeviceKind::Cpu || sees_only_padding(tile) || tile.outputs[0].empty())
      return Op::work(tile, flops, kind).of_kind(Work::Kind::Convolution);
    const ConvTile conv = shape(tile);
    std::optional<WinogradPlan> winograd = choose_winograd_by_phases(conv);
    if (!winograd && !conv.is_narrow()) winograd = choose_winograd(conv);
    // Those kernels multiply in float32.
    return winograd ? winograd->work() : conv.direct_work();
  }

  std::unique_ptr<Kernel> cpu_kernel_with(const Tile& tile, const Chain& chain) const override {
    if (sees_only_padding(tile)) return then_on_cpu(zeros(tile), tile, chain);
    ConvTile conv = shape(tile);
#ifdef SOYBEAN_WITH_ONEDNN
    // Only matrix units beat Winograd's algorithm in float32.
    if (tile.type == ElementType::BFloat16 && suits_onednn(conv) &&
        (has_bfloat16_matrix_units() || !choose_winograd(conv))) {
      if (std::unique_ptr<Kernel> native = onednn_conv(conv)) return then_on_cpu(std::move(native), tile, chain);
    }
#endif
    conv.type = ElementType::Float32;
    // Steps that read no bfloat16 come before the result is rounded to bfloat16.
    Chain own{{}, 0, chain.first_operand};
    Chain rest = chain;
    for (; !rest.empty() && pass_ != ConvPass::FilterGradient; rest = rest.without_first()) {
      if (tile.type != conv.type && rest.steps[0].has_operand() && !rest.starts_with(ChainStep::Kind::Bias)) break;
      own = own.then(rest.steps[0]);
    }
    return then_on_cpu(through_float32(float32_kernel(conv, own), tile, 2), tile, rest);
  }

#ifdef SOYBEAN_WITH_CUDA
  std::unique_ptr<Kernel> cuda_kernel_with(const Tile& tile, const Chain& chain, CudaContext& context) const override {
    if (sees_only_padding(tile)) return then_on_gpu(zeros(tile), tile, chain);
    const auto on_cpu = [&] { return cpu_kernel_with(tile, chain); };
    return gpu_conv(shape(tile), tile, chain, on_cpu, context);
  }
#endif

 private:
  template <typename T>
  T by_pass(T forward, T input_gradient, T filter_gradient) const {
    if (pass_ == ConvPass::Forward) return forward;
    return std::move(pass_ == ConvPass::InputGradient ? input_gradient : filter_gradient);
  }

  bool is_transposed() const { return image_[0] > 0; }

  ConvTile shape(const Tile& tile) const override { return {pass_, windows_, tile}; }

  /// oneDNN's layouts pad an image's few channels to a vector, or fall back to unfolding more slowly than ours.
  static bool suits_onednn(const ConvTile& conv) { return conv.groups > 1 || conv.inputs >= 8; }

  static std::unique_ptr<Kernel> float32_kernel(const ConvTile& conv, const Chain& chain) {
    if (const std::optional<WinogradPlan> plan = choose_winograd_by_phases(conv))
      return winograd_conv_by_phases(conv, *plan, chain);
    if (conv.is_narrow()) return direct_conv(conv, chain);
    const std::optional<WinogradPlan> winograd = choose_winograd(conv);
    return winograd ? winograd_conv(*winograd, chain) : unfolding_conv(conv, chain);
  }

  static bool sees_only_padding(const Tile& tile) { return tile.inputs[0].empty() || tile.inputs[1].empty(); }

  static std::unique_ptr<Kernel> zeros(const Tile& tile) {
    return make_kernel([count = tile.outputs[0].volume(), type = tile.type](const KernelArgs& args) {
      args.stream->apply(BoxOp::run(args.output(0, type), count));
    });
  }

  ConvPass pass_;
  Windows windows_;
  int64_t groups_;
  std::array<int64_t, 2> image_;
};

void require_fitting_filters(Tensor f, const Windows& windows) {
  const Shape filters = f.shape();
  if (filters.size() == 4 && (filters[2] != windows[0].size || filters[3] != windows[1].size)) {
    throw InputError("conv: filters {} do not fit a window of {} x {}", to_string(filters), windows[0].size,
                     windows[1].size);
  }
}

}  // namespace

Tensor conv(Tensor x, Tensor f, const Windows& windows, int64_t groups) {
  require_fitting_filters(f, windows);
  return apply_op<Conv>({x, f}, ConvPass::Forward, windows, groups);
}

namespace ops {

Tensor conv_transpose(Tensor x, Tensor f, const Windows& windows, int64_t groups, const std::array<int64_t, 2>& extra) {
  require_fitting_filters(f, windows);
  const Shape shape = x.shape();
  if (shape.size() != 4)
    throw InputError("conv_transpose: it takes images, but its input has shape {}", to_string(shape));
  std::array<int64_t, 2> image{};
  for (size_t i = 0; i < 2; ++i) {
    const Window& window = windows[i];
    image[i] = (shape[i + 2] - 1) * window.stride + window.span() - window.padding - window.padding_after() + extra[i];
    if (image[i] < 1 || extra[i] < 0 || extra[i] >= window.stride)
      throw InputError(
          "conv_transpose: its padding must leave an image, and its output padding be less than its stride");
  }
  // The result's tiles overlap, as may those that the next op reads, and no route leads straight from one such layout
  // to another.
  return own_copy(apply_op<Conv>({x, f}, ConvPass::InputGradient, windows, groups, image));
}

}  // namespace ops
}  // namespace soybean
