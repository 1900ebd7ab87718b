#include "engine/core/instructions.h"
#include "engine/core/parallel.h"
#include "engine/core/stream.h"
#include "ops/kernels/chain.h"
#include "ops/kernels/cpu_loops.h"
#include "ops/kernels/gemm.h"

namespace soybean {
namespace {

/// Widens A and B into the workspace, without their gaps, and multiplies those.
std::unique_ptr<Kernel> widening_gemm(const Gemm& gemm) {
  Gemm wide = Gemm::dense(gemm.m, gemm.n, gemm.k, gemm.a_transposed, gemm.b_transposed);
  // A stored B is widened as it is packed.
  const int operands = gemm.b_stored ? 1 : 2;
  wide.b_stored = gemm.b_stored;
  if (gemm.b_stored) wide.b_stride = gemm.b_stride;
  const std::shared_ptr<Kernel> product =
      through_float32(cpu_gemm_kernel(wide), {{}, {Box(Shape{gemm.m, gemm.n})}, {}, gemm.type}, 0);
  const std::array copies = {BoxOp::strided(wide.a_storage(), wide.a_storage(), gemm.a_storage(), gemm.a_storage()),
                             BoxOp::strided(wide.b_storage(), wide.b_storage(), gemm.b_storage(), gemm.b_storage())};
  const int64_t a_start = round_up(product->workspace_bytes(), kAlignment);
  const std::array starts = {a_start, a_start + round_up(gemm.m * gemm.k * kElementBytes, kAlignment)};
  const auto body = [=](const KernelArgs& args) {
    KernelArgs widened = args;
    for (int i = 0; i < operands; ++i) {
      BoxOp copy = copies[i];
      copy.target = reinterpret_cast<float*>(args.workspace + starts[i]);
      copy.first = args.input(i, gemm.type);
      args.stream->apply(copy);
      widened.inputs[i] = copy.target.as<float>();
    }
    product->run(widened);
  };
  return make_kernel(body, starts[1] + (operands - 1) * gemm.k * gemm.n * kElementBytes);
}

}  // namespace

void run_gemm_on_cpu(const Gemm& gemm, const float* a, const float* b, float* c) {
  parallel_for_balanced(gemm.count, gemm.m * gemm.n, [&](Range some) {
    Gemm rest = gemm;
    rest.count -= some.begin;
    for (int64_t i = some.begin; i < some.end; ++i, --rest.count)
      cpu_gemm(rest, a + i * gemm.steps[0], b + i * gemm.steps[1], c + i * gemm.steps[2]);
  });
}

bool cpu_multiplies_bfloat16() {
#ifdef SOYBEAN_WITH_ONEDNN
  if (has_bfloat16_matrix_units()) return true;
#endif
  return multiplies_bfloat16_pairs();
}

std::unique_ptr<Kernel> cpu_gemm_kernel(const Gemm& gemm, const Chain& chain) {
  if (gemm.type == ElementType::Float32) return own_gemm_kernel(gemm, chain);
  const Tile tile{{}, {Box(Shape{gemm.m, gemm.n})}, {}, gemm.type};
#ifdef SOYBEAN_WITH_ONEDNN
  if (std::unique_ptr<Kernel> native = gemm.b_stored ? nullptr : onednn_bfloat16_gemm(gemm))
    return then_on_cpu(std::move(native), tile, chain);
#endif
  if (std::unique_ptr<Kernel> paired = own_gemm_kernel(gemm, chain)) return paired;
  return then_on_cpu(widening_gemm(gemm), tile, chain);
}

std::unique_ptr<Kernel> cpu_gemm_sum_kernel(const Gemm& large, const Gemm& small, const Chain& chain) {
#ifdef SOYBEAN_WITH_ONEDNN
  if (large.type != ElementType::Float32 && !large.b_stored && has_bfloat16_matrix_units()) return nullptr;
#endif
  return own_gemm_kernel(large, chain, small);
}

std::string cpu_library() {
  std::string text = std::string(instruction_set_name()) + " kernels";
#ifdef SOYBEAN_WITH_ONEDNN
  text += " and " + onednn_version();
#endif
  return text;
}

}  // namespace soybean
