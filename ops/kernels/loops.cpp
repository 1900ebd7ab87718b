#include "ops/kernels/loops.h"

#include <utility>

namespace soybean {

void Loops::run_product(const Gemm& gemm, const float* a, const float* b, float* c) const {
#ifdef SOYBEAN_WITH_CUDA
  if (gpu_ != nullptr) return run_gemm_on_gpu(gemm, a, b, {reinterpret_cast<std::byte*>(c), gemm.type}, *gpu_);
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
