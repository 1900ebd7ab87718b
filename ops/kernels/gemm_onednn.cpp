#include <oneapi/dnnl/dnnl.h>

#include "engine/core/error.h"
#include "ops/kernels/gemm.h"
#include "ops/kernels/onednn.h"

namespace soybean {

std::unique_ptr<Kernel> onednn_bfloat16_gemm(const Gemm& gemm) {
  if (!has_bfloat16_matrix_units()) return nullptr;
  const auto matrix = [](int64_t rows, int64_t columns, int64_t stride, bool transposed) {
    return dnnl::memory::desc({rows, columns}, dnnl::memory::data_type::bf16,
                              transposed ? dnnl::memory::dims{1, stride} : dnnl::memory::dims{stride, 1});
  };
  const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  const auto product =
      describe_primitive<dnnl::matmul>(engine, attributes,
                                       std::tuple(matrix(gemm.m, gemm.k, gemm.a_stride, gemm.a_transposed),
                                                  matrix(gemm.k, gemm.n, gemm.b_stride, gemm.b_transposed),
                                                  matrix(gemm.m, gemm.n, gemm.c_stride, false)));
  if (is_reference(product)) return nullptr;

  std::unordered_map<int, dnnl::memory> operands;
  for (const int role : {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST, DNNL_ARG_SCRATCHPAD})
    operands[role] = dnnl::memory(product.query_md(dnnl::query::exec_arg_md, role), engine, DNNL_MEMORY_NONE);
  const auto body = [engine, operands, primitive = dnnl::matmul(product),
                     stream = dnnl::stream(engine)](const KernelArgs& args) mutable {
    operands.at(DNNL_ARG_SRC).set_data_handle(const_cast<float*>(args.inputs[0]));
    operands.at(DNNL_ARG_WEIGHTS).set_data_handle(const_cast<float*>(args.inputs[1]));
    operands.at(DNNL_ARG_DST).set_data_handle(args.outputs[0]);
    operands.at(DNNL_ARG_SCRATCHPAD).set_data_handle(args.workspace);
    primitive.execute(stream, operands);
    stream.wait();
  };
  return make_kernel(body, static_cast<int64_t>(product.scratchpad_desc().get_size()));
}

bool has_bfloat16_matrix_units() {
  constexpr auto kNeeded = static_cast<unsigned>(dnnl::cpu_isa::avx512_core_amx);
  return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & kNeeded) == kNeeded;
}

std::string onednn_version() {
  const dnnl_version_t& version = *dnnl_version();
  return fmt::format("oneDNN {}.{}.{}", version.major, version.minor, version.patch);
}

}  // namespace soybean
