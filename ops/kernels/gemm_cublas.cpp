// cuBLAS is column-major, and a row-major matrix is its own transpose there: so C = A·B is run as Cᵀ = Bᵀ·Aᵀ.

#include "engine/core/error.h"
#include "engine/device/cuda/cuda_stream.h"
#include "engine/device/cuda/fast_path.h"
#include "ops/kernels/chain.h"
#include "ops/kernels/gemm.h"

namespace soybean {
namespace {

cublasOperation_t operation(bool transposed) { return transposed ? CUBLAS_OP_T : CUBLAS_OP_N; }
cudaDataType_t cuda_type(ElementType type) { return type == ElementType::BFloat16 ? CUDA_R_16BF : CUDA_R_32F; }

bool allows_tf32(const Gemm& gemm, const CudaContext& context) {
  return gemm.type == ElementType::Float32 && context.settings().precision == Precision::Tf32;
}

std::unique_ptr<Kernel> plain_gemm(const Gemm& gemm, CudaContext& context) {
  return make_kernel([gemm, &context](const KernelArgs& args) {
    SOYBEAN_ASSERT(args.stream == &context.stream());
    run_gemm_on_gpu(gemm, args.inputs[0], args.inputs[1], args.output(0, gemm.type), context);
  });
}

/// What one kernel of cuBLASLt's does with a product, in this order. Its operands follow A and B.
struct Epilogue {
  enum class Last { Nothing, Sum, Relu, Gelu, GeluGradient };

  bool bias = false;
  Last last = Last::Nothing;

  bool has_gelu_input() const { return last == Last::Gelu || last == Last::GeluGradient; }

  cublasLtEpilogue_t code() const {
    if (last == Last::Relu) return bias ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_RELU;
    if (last == Last::Gelu) return bias ? CUBLASLT_EPILOGUE_GELU_AUX_BIAS : CUBLASLT_EPILOGUE_GELU_AUX;
    if (last == Last::GeluGradient) return CUBLASLT_EPILOGUE_DGELU;
    return bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
  }
};

class FusedGemm final : public Kernel {
 public:
  FusedGemm(const Gemm& gemm, Epilogue epilogue, CudaContext& context)
      : gemm_(gemm), epilogue_(epilogue), context_(context) {
    create_into(product_, "cublasLtMatmulDescCreate", SOYBEAN_LAZY(cublasLtMatmulDescCreate),
                allows_tf32(gemm, context) ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F);
    set(CUBLASLT_MATMUL_DESC_TRANSA, operation(gemm.b_transposed));
    set(CUBLASLT_MATMUL_DESC_TRANSB, operation(gemm.a_transposed));
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue.code());
    if (epilogue.has_gelu_input()) set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, gemm.c_stride);
    const auto describe = [&](Layout& layout, int64_t rows, int64_t columns, bool transposed, int64_t stride) {
      create_into(layout, "cublasLtMatrixLayoutCreate", SOYBEAN_LAZY(cublasLtMatrixLayoutCreate), cuda_type(gemm.type),
                  transposed ? rows : columns, transposed ? columns : rows, stride);
    };
    describe(a_, gemm.m, gemm.k, gemm.a_transposed, gemm.a_stride);
    describe(b_, gemm.k, gemm.n, gemm.b_transposed, gemm.b_stride);
    describe(c_, gemm.m, gemm.n, false, gemm.c_stride);
    choose_algorithm();
  }

  int64_t workspace_bytes() const override { return narrows_bias() ? gemm_.n * element_bytes(gemm_.type) : 0; }

  void run(const KernelArgs& args) override {
    SOYBEAN_ASSERT(args.stream == &context_.stream());
    if (narrows_bias()) args.stream->apply(BoxOp::run({args.workspace, gemm_.type}, gemm_.n, args.inputs[2]));
    if (epilogue_.bias)
      set(CUBLASLT_MATMUL_DESC_BIAS_POINTER,
          narrows_bias() ? static_cast<const void*>(args.workspace) : args.inputs[2]);
    const float* operand = args.inputs[epilogue_.bias ? 3 : 2];
    if (epilogue_.has_gelu_input())
      set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER,
          epilogue_.last == Epilogue::Last::Gelu ? args.outputs[1] : operand);
    const bool sums = epilogue_.last == Epilogue::Last::Sum;
    const float alpha = 1;
    const float beta = sums ? 1 : 0;
    SOYBEAN_LIBRARY(cublasLtMatmul, context_.cublas_lt(), product_.get(), &alpha, args.inputs[1], b_.get(),
                    args.inputs[0], a_.get(), &beta, sums ? operand : args.outputs[0], c_.get(), args.outputs[0],
                    c_.get(), &algorithm_, context_.cublas_workspace().data(), context_.cublas_workspace().size(),
                    native_stream(*args.stream));
  }

 private:
  using Layout = Owned<cublasLtMatrixLayout_t, SOYBEAN_LAZY(cublasLtMatrixLayoutDestroy)>;

  /// cuBLASLt takes a bias of the result's type.
  bool narrows_bias() const { return epilogue_.bias && gemm_.type != ElementType::Float32; }

  template <typename Value>
  void set(cublasLtMatmulDescAttributes_t attribute, Value value) {
    SOYBEAN_LIBRARY(cublasLtMatmulDescSetAttribute, product_.get(), attribute, &value, sizeof value);
  }

  void choose_algorithm() {
    Owned<cublasLtMatmulPreference_t, SOYBEAN_LAZY(cublasLtMatmulPreferenceDestroy)> wishes;
    create_into(wishes, "cublasLtMatmulPreferenceCreate", SOYBEAN_LAZY(cublasLtMatmulPreferenceCreate));
    const auto wish = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      SOYBEAN_LIBRARY(cublasLtMatmulPreferenceSetAttribute, wishes.get(), attribute, &value, sizeof value);
    };
    wish(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{context_.cublas_workspace().size()});
    // The other schemes add the parts of a long sum in the result's type.
    wish(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    for (const auto operand : {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                               CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES})
      wish(operand, uint32_t{16});
    // It takes their alignment from these addresses, which each run replaces.
    if (epilogue_.bias) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, uintptr_t{16});
    if (epilogue_.has_gelu_input()) set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, uintptr_t{16});
    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    SOYBEAN_LIBRARY(cublasLtMatmulAlgoGetHeuristic, context_.cublas_lt(), product_.get(), b_.get(), a_.get(), c_.get(),
                    c_.get(), wishes.get(), 1, &best, &found);
    if (found == 0) throw RunError("it has no algorithm");
    algorithm_ = best.algo;
  }

  Gemm gemm_;
  Epilogue epilogue_;
  CudaContext& context_;
  Owned<cublasLtMatmulDesc_t, SOYBEAN_LAZY(cublasLtMatmulDescDestroy)> product_;
  Layout a_, b_, c_;
  cublasLtMatmulAlgo_t algorithm_{};
};

/// `rest` follows in a pass of our own.
FastPath fused_path(const char* name, const Gemm& gemm, Epilogue epilogue, const Chain& rest, CudaContext& context) {
  const auto build = [=, &context] {
    const Tile result{{}, {Box(Shape{gemm.m, gemm.n})}, {}, gemm.type};
    Kernels kernels;
    kernels.push_back(then_on_gpu(std::make_unique<FusedGemm>(gemm, epilogue, context), result, rest));
    return kernels;
  };
  return {name, build};
}

TrialTile trial_of(const Gemm& gemm, const Chain& chain, const CudaContext& context) {
  return TrialTile::of_product(
      fmt::format("a {} x {} x {} product ({}{}, rows of {} and {})", gemm.m, gemm.n, gemm.k,
                  gemm.a_transposed ? 'T' : 'N', gemm.b_transposed ? 'T' : 'N', gemm.a_stride, gemm.b_stride),
      gemm.type, {gemm.a_storage().volume(), gemm.b_storage().volume()}, {gemm.m, gemm.n}, chain,
      allows_tf32(gemm, context));
}

}  // namespace

void run_gemm_on_gpu(const Gemm& gemm, const float* a, const float* b, ElementPointer c, CudaContext& context) {
  const float alpha = 1;
  const float beta = gemm.accumulate ? 1 : 0;
  const cudaDataType_t type = cuda_type(gemm.type);
  const cublasComputeType_t compute = allows_tf32(gemm, context) ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
  if (gemm.count == 1) {
    SOYBEAN_LIBRARY(cublasGemmEx_64, context.cublas(), operation(gemm.b_transposed), operation(gemm.a_transposed),
                    gemm.n, gemm.m, gemm.k, &alpha, b, type, gemm.b_stride, a, type, gemm.a_stride, &beta, c.bytes,
                    cuda_type(c.type), gemm.c_stride, compute, CUBLAS_GEMM_DEFAULT);
  } else {
    SOYBEAN_LIBRARY(cublasGemmStridedBatchedEx_64, context.cublas(), operation(gemm.b_transposed),
                    operation(gemm.a_transposed), gemm.n, gemm.m, gemm.k, &alpha, b, type, gemm.b_stride, gemm.steps[1],
                    a, type, gemm.a_stride, gemm.steps[0], &beta, c.bytes, cuda_type(c.type), gemm.c_stride,
                    gemm.steps[2], gemm.count, compute, CUBLAS_GEMM_DEFAULT);
  }
}

std::unique_ptr<Kernel> cublas_gemm(const Gemm& gemm, const Chain& chain, CudaContext& context) {
  SOYBEAN_ASSERT(!gemm.accumulate);
  if (gemm.b_stored) return cublas_widening_gemm(gemm, chain, context);
  const Tile result{{}, {Box(Shape{gemm.m, gemm.n})}, {}, gemm.type};
  using enum Epilogue::Last;
  std::vector<FastPath> fast;
  const bool bias = chain.starts_with(ChainStep::Kind::Bias);
  const Chain after_bias = bias ? chain.without_first() : chain;
  if (after_bias.starts_with_relu(ChainStep::Kind::Clip))
    fast.push_back(fused_path("cuBLASLt with a ReLU", gemm, {bias, Relu}, after_bias.without_first(), context));
  // With a pass of ours to follow in any case, a bias or a sum costs little there.
  if (bias && after_bias.empty()) fast.push_back(fused_path("cuBLASLt with a bias", gemm, {true}, {}, context));
  if (after_bias.length == 1 && after_bias.starts_with(ChainStep::Kind::Add))
    fast.push_back(fused_path("cuBLASLt with a sum", gemm, {bias, Sum}, {}, context));
  const auto plain = [&] { return then_on_gpu(plain_gemm(gemm, context), result, chain); };
  return prove(trial_of(gemm, chain, context), plain, fast, context).share();
}

std::unique_ptr<Kernel> cublas_gemm_with_gelu(const Gemm& gemm, const Chain& chain, bool is_gradient, MakePlain apart,
                                              CudaContext& context) {
  // cuBLASLt takes GELU's input only in rows of a multiple of 8.
  if (gemm.n % 8 != 0 || gemm.b_stored) return apart();
  TrialTile trial = trial_of(gemm, chain, context);
  trial.variant += is_gradient ? ", gelu dx" : ", gelu";
  // Far from zero, GELU could not be told from ReLU.
  trial.inputs[0].scale = std::exp2(std::round(std::log2(4 / std::sqrt(static_cast<float>(gemm.k)))));
  if (!chain.empty()) trial.inputs[2].scale = 1;
  (is_gradient ? trial.inputs : trial.outputs).push_back({gemm.m * gemm.n, gemm.type, 4});
  const Epilogue epilogue{!chain.empty(), is_gradient ? Epilogue::Last::GeluGradient : Epilogue::Last::Gelu};
  return prove(trial, apart, {fused_path("cuBLASLt with GELU", gemm, epilogue, {}, context)}, context).share();
}

}  // namespace soybean
