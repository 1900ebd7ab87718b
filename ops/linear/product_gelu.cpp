#include "ops/linear/product_gelu.h"

#include "ops/kernels/chain.h"
#include "ops/kernels/joined.h"

namespace soybean {
namespace {

class ProductWithGelu final : public JoinedOp {
 public:
  ProductWithGelu(const Gemm& gemm, const Compute& product, const Compute& gelu)
      : JoinedOp({product, gelu}), gemm_(gemm) {}

#ifdef SOYBEAN_WITH_CUDA
  std::unique_ptr<Kernel> cuda_kernel(const Tile& tile, CudaContext& context) const override {
    const auto apart = [&] { return JoinedOp::cuda_kernel(tile, context); };
    return cublas_gemm_with_gelu(gemm_, Unchained(*parts().front().op).chain, parts().back().inputs.size() > 1, apart,
                                 context);
  }
#endif

 private:
  [[maybe_unused]] Gemm gemm_;
};

}  // namespace

std::optional<Compute> product_with_gelu(const Gemm& gemm, const Compute& product, const Compute& next,
                                         bool only_reader) {
  const std::string name = next.op->name();
  const Chain chain = Unchained(*product.op).chain;
  // Where GELU is the only reader, it works in place, which keeping its input would prevent.
  const bool is_forward = name == "gelu_tanh" && !only_reader &&
                          (chain.empty() || (chain.length == 1 && chain.starts_with(ChainStep::Kind::Bias)));
  const bool is_gradient = name == "gelu_tanh dx" && only_reader && chain.empty();
  if ((!is_forward && !is_gradient) || next.inputs[0] != product.outputs[0] ||
      next.tile.inputs[0] != product.tile.outputs[0])
    return std::nullopt;
  Compute first = product;
  Compute second = next;
  if (is_gradient) first.outputs[0] = second.inputs[0] = second.outputs[0];
  std::optional<Compute> both = std::make_shared<ProductWithGelu>(gemm, first, second)->kernel();
  // The epilogue's operands must be distinct, to have their own places.
  return both && both->inputs.size() + 1 == product.inputs.size() + next.inputs.size() ? both : std::nullopt;
}

}  // namespace soybean
