// Products on a GPU with a weight that is stored in fewer bits.

#include "engine/device/cuda/cuda_context.h"
#include "engine/device/cuda/cuda_stream.h"
#include "ops/kernels/gemm.h"
#include "tests/cuda/strict_backend.h"
#include "tests/support/catch.h"
#include "tests/support/samples.h"

namespace soybean {
namespace {

TEST_CASE("a stored weight is widened in as many strips as the workspace needs", "[cuda]") {
  for (const int64_t limit : {40 << 10, 1 << 20}) {
    for (const ElementType stored : {ElementType::Float16, ElementType::Int32}) {
      for (const bool is_transposed : {false, true}) {
        CAPTURE(limit, name_of(stored), is_transposed);
        Gemm gemm = Gemm::dense(7, 224, 64, false, is_transposed);
        const HostTensor a = gaussian({gemm.m, gemm.k}, 1);
        const StoredSample b(gemm.b_storage().shape(), stored, 2);
        std::vector<float> expected(gemm.m * gemm.n);
        cpu_gemm(gemm, a.values.data(), b.values.values.data(), expected.data());
        gemm.b_stored = b.form;
        std::vector<float> found(expected.size());
        with_standin_context({Precision::Fp32}, limit, [&](CudaContext& context) {
          const std::unique_ptr<Kernel> kernel = cublas_gemm(gemm, {}, context);
          CHECK(kernel->workspace_bytes() <= std::min(limit / 2, gemm.most_strip_bytes()));
          std::vector<Memory> memory;
          const auto upload = [&](const std::vector<float>& values) {
            memory.push_back(allocate_on_gpu(std::ssize(values) * kElementBytes));
            context.stream().copy(memory.back().get(), values.data(), std::ssize(values) * kElementBytes);
            return reinterpret_cast<float*>(memory.back().get());
          };
          const Memory workspace = allocate_on_gpu(kernel->workspace_bytes());
          const KernelArgs args{
              {{upload(a.values), upload(b.stored.values)}, {upload(found)}}, workspace.get(), {}, &context.stream()};
          kernel->run(args);
          context.stream().copy(found.data(), args.outputs[0], std::ssize(found) * kElementBytes);
          SOYBEAN_CUDA(cudaStreamSynchronize, native_stream(context.stream()));
        });
        CHECK(relative_error(found, {expected.begin(), expected.end()}) < 1e-6);
      }
    }
  }
}

}  // namespace
}  // namespace soybean
