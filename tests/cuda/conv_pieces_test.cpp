#include "engine/device/cuda/cuda_context.h"
#include "engine/device/cuda/cuda_stream.h"
#include "ops/conv/conv_cudnn.h"
#include "tests/cuda/strict_backend.h"
#include "tests/ops/conv_check.h"
#include "tests/support/catch.h"

namespace soybean {
namespace {

TEST_CASE("a convolution past cuDNN's limit runs in pieces, with and without uneven padding", "[cuda]") {
  standin::reset(roomy_gpus(5));
  SOYBEAN_CUDA(cudaSetDevice, 0);
  CudaStream stream(false);
  CudaContext context(stream, {Precision::Fp32}, 1 << 20, std::make_shared<Notices>());
  const auto run = [&](const ConvTile& tile, const std::vector<float>& a, const std::vector<float>& b,
                       std::vector<float>& c) {
    const ConvPieces pieces(tile, 500);
    CHECK(pieces.batches().size() == 2);
    const std::unique_ptr<Kernel> kernel = cudnn_conv(pieces, context);
    std::vector<Memory> memory;
    const auto upload = [&](const std::vector<float>& values) {
      stream.copy(memory.emplace_back(allocate_on_gpu(4 * std::ssize(values))).get(), values.data(),
                  4 * std::ssize(values));
      return reinterpret_cast<float*>(memory.back().get());
    };
    const Memory workspace = allocate_on_gpu(kernel->workspace_bytes());
    const KernelArgs args{{{upload(a), upload(b)}, {upload(c)}}, workspace.get(), {}, &stream};
    kernel->run(args);
    stream.copy(c.data(), args.outputs[0], 4 * std::ssize(c));
    SOYBEAN_CUDA(cudaStreamSynchronize, stream.get());
  };
  const Windows windows = {{{3, 1, 1}, {3, 1, 1}}};
  check_conv_kernel({{11, 3, 6, 5}, 4, windows}, run);
  check_conv_kernel({{11, 3, 8, 5}, 4, windows, 1, Range{0, 5}}, run);
  CHECK(standin::take_violations().empty());
}

}  // namespace
}  // namespace soybean
