#include "ops/linear/linear.h"

#include "engine/graph/graph.h"
#include "ops/kernels/chain.h"
#include "ops/linear/product_update.h"
#include "ops/optimizer/update_op.h"

namespace soybean {
namespace {

/// A product of two matrices, written as a signature such as "dy[n,k], x[n,c] -> dw[k,c]". The output's first index
/// is the first input's.
class Contraction : public ChainHost {
 public:
  Contraction(std::string name, std::string_view signature) : name_(std::move(name)), signature_(signature) {
    signature_.product().flops(2).role("k", IndexRole::Channel);
  }

  std::string name() const override { return name_; }
  Signature signature() const override { return signature_; }

  std::unique_ptr<Kernel> cpu_kernel_with(const Tile& tile, const Chain& chain) const override {
    return then_on_cpu(cpu_gemm_kernel(gemm(tile)), tile, chain);
  }

#ifdef SOYBEAN_WITH_CUDA
  std::unique_ptr<Kernel> cuda_kernel_with(const Tile& tile, const Chain& chain, CudaContext& context) const override {
    return cublas_gemm(gemm(tile), chain, context);
  }
#endif

 private:
  Gemm gemm(const Tile& tile) const {
    const std::vector<Signature::Dim>& output = signature_.outputs()[0].dims;
    const bool a_transposed = signature_.inputs()[0].dims[0] != output[0];
    const bool b_transposed = signature_.inputs()[1].dims[1] != output[1];
    return Gemm::dense(tile.outputs[0].size(0), tile.outputs[0].size(1), tile.inputs[0].size(a_transposed ? 0 : 1),
                       a_transposed, b_transposed, tile.type);
  }

  std::string name_;
  Signature signature_;
};

class WeightGradient final : public Contraction {
 public:
  WeightGradient() : Contraction("linear dw", "dy[n,k], x[n,c] -> dw[k,c]") {}

  std::shared_ptr<const Op> fused_with(const std::shared_ptr<const Op>& next, size_t input) const override {
    return input == 1 && dynamic_cast<const UpdateOp*>(next.get()) != nullptr
               ? product_with_update(shared_from_this(), next)
               : nullptr;
  }
};

class Linear final : public Contraction {
 public:
  // The output lacks c, so splitting c leaves partial sums.
  Linear() : Contraction("linear", "x[n,c], w[k,c] -> y[n,k]") {}

  Tensors gradient(const GradientArgs& args) const override {
    const auto [x, w] = args.inputs<2>();
    Tensors gradients(2);
    if (args.wants(0)) gradients[0] = apply_op<Contraction>({args.dy(), w}, "linear dx", "dy[n,k], w[k,c] -> dx[n,c]");
    if (args.wants(1)) gradients[1] = apply_op<WeightGradient>({args.dy(), x});
    return gradients;
  }
};

}  // namespace

Tensor linear(Tensor x, Tensor w) { return apply_op<Linear>({x, w}); }

}  // namespace soybean
