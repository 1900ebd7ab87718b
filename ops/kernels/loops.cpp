#include "ops/kernels/loops.h"

#include <utility>

namespace soybean {

namespace {

class OpOfFunctions final : public Op, public FormedOp {
 public:
  OpOfFunctions(std::string name, Signature signature, MakeKernel kernel, MakeGradient gradient, Form form)
      : name_(std::move(name)),
        signature_(std::move(signature)),
        kernel_(std::move(kernel)),
        gradient_(std::move(gradient)),
        form_(std::move(form)) {}

  std::string name() const override { return name_; }
  Signature signature() const override { return signature_; }
  Form form() const override { return form_; }
  Tensors gradient(const GradientArgs& args) const override { return gradient_ ? gradient_(args) : Op::gradient(args); }

  Work work(const Tile& tile, double flops, DeviceKind kind) const override {
    return kernel_ ? Op::work(tile, flops, kind) : Work();
  }

  std::unique_ptr<Kernel> cpu_kernel(const Tile& tile) const override { return kernel_(tile, Loops()); }
  std::unique_ptr<Kernel> cuda_kernel(const Tile& tile, CudaContext& context) const override {
    return kernel_(tile, Loops(&context));
  }

 private:
  std::string name_;
  Signature signature_;
  MakeKernel kernel_;
  MakeGradient gradient_;
  Form form_;
};

}  // namespace

void Loops::run_product(const Gemm& gemm, const float* a, const float* b, float* c) const {
#ifdef SOYBEAN_WITH_CUDA
  if (gpu_ != nullptr) return run_gemm_on_gpu(gemm, a, b, c, *gpu_);
#endif
  SOYBEAN_ASSERT(gpu_ == nullptr && gemm.type == ElementType::Float32);
  run_gemm_on_cpu(gemm, a, b, c);
}

std::unique_ptr<Kernel> Loops::product(const Gemm& gemm) const {
#ifdef SOYBEAN_WITH_CUDA
  if (gpu_ != nullptr) return cublas_gemm(gemm, {}, *gpu_);
#endif
  SOYBEAN_ASSERT(gpu_ == nullptr);
  return cpu_gemm_kernel(gemm);
}

Tensors apply_loops(std::string name, const Signature& signature, const Tensors& inputs, MakeKernel kernel,
                    MakeGradient gradient, Form form) {
  return inputs.front().graph().apply(std::make_shared<OpOfFunctions>(std::move(name), signature, std::move(kernel),
                                                                      std::move(gradient), std::move(form)),
                                      inputs);
}

}  // namespace soybean
