#include "ops/scan/scan.h"

#include "engine/core/error.h"
#include "ops/kernels/indexed.h"
#include "ops/scan/scan_kernel.h"

namespace soybean::ops {
namespace {

class Scan final : public Op {
 public:
  Scan(const ScanKind& kind, const Tensors& inputs) : kind_(kind), decays_(inputs[3].shape()) {
    const int64_t keys = inputs[0].shape()[2] / decays_[2];
    const int64_t values = inputs[2].shape()[2] / decays_[2];
    // For each position, so many products with the state, and about as many again within its chunk.
    const int64_t products = (kind.has_beta ? 3 : 2) * (kind.is_gradient ? 5 : 2);
    const int64_t each = products * (keys * values + kind.chunk * (keys + values) / 3);
    flops_ = static_cast<double>(each * volume(decays_)) / points_of(signature(), inputs);
  }

  std::string name() const override { return kind_.is_gradient ? "scan gradients" : "scan"; }

  Signature signature() const override {
    constexpr const char* kStates = "states[n,h,chunks,(keys,values)]";
    const std::string rest = kind_.is_gradient ? fmt::format(
                                                     ", {}, do[n,t,(h,values)] -> dq[n,t,(h,keys)], dk[n,t,(h,keys)], "
                                                     "dv[n,t,(h,values)], ddecay[n,t,h]{}",
                                                     kStates, kind_.has_beta ? ", dbeta[n,t,h]" : "")
                                               : fmt::format(" -> o[n,t,(h,values)], {}", kStates);
    Signature signature(fmt::format("q[n,t,(h,keys)], k[n,t,(h,keys)], v[n,t,(h,values)], decay[n,t,h]{}{}{}",
                                    kind_.has_beta ? ", beta[n,t,h]" : "", kind_.has_segments ? ", segments[n,t]" : "",
                                    rest));
    if (kind_.has_segments) signature.type("segments", ElementType::Int32);
    signature.extent("h", decays_[2]).extent("chunks", divide_up(decays_[1], kind_.chunk)).whole("t").whole("chunks");
    return signature.order(StorageOrder::RowMajor).role("h", IndexRole::Head).flops(flops_);
  }

  Tensors gradient(const GradientArgs& args) const override {
    if (args.has_dy(1)) throw InputError("scan: its states have no gradient");
    Tensors inputs;
    for (int i = 0; i < kind_.forward_inputs(); ++i) inputs.push_back(input_of(args.output(), i));
    inputs.insert(inputs.end(), {args.output(1), args.dy()});
    ScanKind kind = kind_;
    kind.is_gradient = true;
    Tensors gradients = args.output().graph().apply(std::make_shared<Scan>(kind, inputs), inputs);
    gradients.resize(kind.forward_inputs());
    return gradients;
  }

  Work work(const Tile& tile, double flops, DeviceKind kind) const override {
    Work own = Op::work(tile, flops, kind);
    own.workspace = kind == DeviceKind::Gpu ? scan_workspace_on_gpu(kind_, tile) : 0;
    return own;
  }

  std::unique_ptr<Kernel> cpu_kernel(const Tile& tile) const override { return scan_kernel(kind_, tile, Loops()); }
  std::unique_ptr<Kernel> cuda_kernel(const Tile& tile, CudaContext& context) const override {
    return scan_kernel(kind_, tile, Loops(&context));
  }

 private:
  ScanKind kind_;
  Shape decays_;
  double flops_ = 0;
};

}  // namespace

Tensors scan(Tensor q, Tensor k, Tensor v, Tensor decay, Tensor beta, Tensor segments) {
  constexpr int64_t kChunk = 64;
  Tensors inputs = {q, k, v, decay};
  if (std::ranges::any_of(inputs, [](Tensor x) { return x.shape().size() != 3; }))
    throw InputError("scan: its queries, keys, values and decays must have 3 dimensions");
  if (beta) inputs.push_back(beta);
  if (segments) inputs.push_back(segments);
  const ScanKind kind{std::min(kChunk, decay.shape()[1]), static_cast<bool>(beta), static_cast<bool>(segments)};
  return q.graph().apply(std::make_shared<Scan>(kind, inputs), inputs);
}

}  // namespace soybean::ops
