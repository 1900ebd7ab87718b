// The stand-in is only worth running on if it notices mistakes. These tests make them on purpose.

#include <cublas_v2.h>
#include <cudnn.h>

#include <array>
#include <cmath>
#include <set>
#include <thread>

#include "tests/standin/test_helpers.h"

namespace soybean::standin {
namespace {

constexpr float kOne = 1, kZero = 0;

TEST_CASE("a missing event gives a wrong result for some seed", "[standin]") {
  const auto wrong_seeds = [](bool waits, bool host_waits_for_writer) {
    uint64_t wrong = 0;
    for (uint64_t seed = 0; seed < kSeeds; ++seed) {
      const Fresh fresh({.seed = seed});
      const cudaStream_t writer = new_stream(), reader = new_stream();
      const cudaEvent_t written = new_event();
      float* data = new_floats(2);
      launch(writer, [=] { data[0] = 7; }, {data});
      cudaEventRecord(written, writer);
      if (waits) cudaStreamWaitEvent(reader, written);
      launch(reader, [=] { data[1] = data[0]; }, {data});
      if (host_waits_for_writer) cudaStreamSynchronize(writer);
      while (cudaStreamQuery(reader) == cudaErrorNotReady) continue;
      wrong += data[1] != 7;
    }
    return wrong;
  };
  for (const bool host_waits_for_writer : {false, true}) {
    CHECK(wrong_seeds(true, host_waits_for_writer) == 0);
    CHECK(wrong_seeds(false, host_waits_for_writer) > 0);
  }
}

TEST_CASE("pinned memory is read late, and pageable memory at once", "[standin]") {
  const Fresh fresh;
  const cudaStream_t stream = new_stream();
  float* data = new_floats(2);
  CHECK(std::isnan(data[0]));
  float* pinned = nullptr;
  cudaHostAlloc(&pinned, sizeof(float), cudaHostAllocDefault);
  float pageable = *pinned = 1;
  {
    const AllocationBan ban;
    cudaMemcpyAsync(data, &pageable, sizeof(float), cudaMemcpyDefault, stream);
    cudaMemcpyAsync(data + 1, pinned, sizeof(float), cudaMemcpyDefault, stream);
    pageable = *pinned = 2;
    cudaStreamSynchronize(stream);
  }
  CHECK(first(2, data) == Floats{1, 2});
  CHECK(counts().host_synchronisations == 2);
}

TEST_CASE("a machine may lack a driver or memory", "[standin]") {
  const Fresh fresh({.driver = false});
  int count = -7;
  CHECK(cudaGetDeviceCount(&count) == cudaErrorInsufficientDriver);
  CHECK(count == -7);

  reset({.memory_bytes = 1024});
  new_floats(200);
  void* more = nullptr;
  CHECK(cudaMalloc(&more, 400) == cudaErrorMemoryAllocation);
  CHECK(cudaGetLastError() == cudaErrorMemoryAllocation);
  CHECK(cudaGetLastError() == cudaSuccess);
  CHECK(take_violations().empty());
  reset({});
  CHECK(violated("still alive"));
}

TEST_CASE("bad pointers are rejected", "[standin]") {
  const Fresh fresh;
  cudaSetDevice(1);
  float* remote = new_floats(4);
  cudaSetDevice(0);
  const cudaStream_t stream = new_stream();
  float* data = new_floats(4);
  float host = 0;
  CHECK(rejected(launch(stream, [] {}, {&host}), "not device memory"));
  CHECK(rejected(launch(stream, [] {}, {remote}), "no peer access"));
  CHECK(rejected(cudaMemcpyAsync(data, remote, 4, cudaMemcpyDefault, stream), "no peer access"));
  CHECK(rejected(cudaMemsetAsync(data + 1, 0, 16, stream), "overruns"));
  CHECK(rejected(cudaMemcpyAsync(data, data + 1, 8, cudaMemcpyDefault, stream), "overlap"));
  CHECK(rejected(cudaFree(data + 1), "did not come from cudaMalloc"));
  CHECK(rejected(cudaFreeHost(data), "did not come from cudaHostAlloc"));

  CHECK(cudaDeviceEnablePeerAccess(1, 0) == cudaSuccess);
  CHECK(launch(stream, [=] { remote[4] = 0; }, {remote, data, nullptr}) == cudaSuccess);
  CHECK(rejected(cudaFree(data), "pending work"));
  cudaStreamSynchronize(stream);
  CHECK(cudaFree(data) == cudaSuccess);
  CHECK(rejected(cudaMemcpyAsync(&host, data, 4, cudaMemcpyDefault, stream), "freed"));
  CHECK(rejected(cudaFree(remote), "wrote just outside"));
}

TEST_CASE("streams, events and handles belong to one device", "[standin]") {
  const Fresh fresh;
  const cudaStream_t stream = new_stream();
  cublasHandle_t blas = nullptr;
  cudnnHandle_t dnn = nullptr;
  cublasCreate(&blas);
  cudnnCreate(&dnn);
  CHECK(rejected(cudaStreamSynchronize(nullptr), "null stream"));
  CHECK(rejected(cudaSetDevice(8), "no GPU 8"));

  cudaSetDevice(1);
  const cudaStream_t other = new_stream();
  CHECK(rejected(launch(stream, [] {}, {}), "current device is 1"));
  CHECK(rejected(cudaEventRecord(new_event(), stream), "event belongs to GPU 1"));
  CHECK(rejected(cublasSetStream(blas, stream), "current device is 1"));
  CHECK(rejected(cudnnSetStream(dnn, stream), "current device is 1"));
  cudaSetDevice(0);
  CHECK(rejected(cudnnSetStream(dnn, other), "stream to GPU 1"));
  cudaStreamDestroy(stream);
  CHECK(rejected(cudaStreamQuery(stream), "not a live stream"));
}

TEST_CASE("a ban stops its own thread from allocating", "[standin]") {
  const Fresh fresh;
  void* data = new_floats(1);
  cudaStream_t stream = nullptr;
  cudaEvent_t event = nullptr;
  cublasHandle_t blas = nullptr;
  cudnnHandle_t dnn = nullptr;
  const AllocationBan ban;
  CHECK(rejected(cudaFree(data), "AllocationBan"));
  CHECK(rejected(cudaMalloc(&data, 4), "AllocationBan"));
  CHECK(rejected(cudaHostAlloc(&data, 4, 0), "AllocationBan"));
  CHECK(rejected(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, 0), "AllocationBan"));
  CHECK(rejected(cudaEventCreateWithFlags(&event, 0), "AllocationBan"));
  CHECK(rejected(cublasCreate(&blas), "AllocationBan"));
  CHECK(rejected(cudnnCreate(&dnn), "AllocationBan"));
  std::thread([&] { cudaFree(data); }).join();
  CHECK(counts().live_objects == 0);
}

TEST_CASE("products are column-major and checked", "[standin]") {
  const Fresh fresh;
  const cudaStream_t stream = new_stream();
  float *a = new_floats(4, {1, 2, 3, 4}), *b = new_floats(2, {1, 10}), *c = new_floats(2), *workspace = new_floats(128);
  cublasHandle_t blas = nullptr;
  cublasCreate(&blas);
  const auto product = [&](cublasOperation_t operation, int lda, const float* beta) {
    return cublasGemmEx_64(blas, operation, CUBLAS_OP_N, 2, 1, 2, &kOne, a, CUDA_R_32F, lda, b, CUDA_R_32F, 2, beta, c,
                           CUDA_R_32F, 2, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
  };
  CHECK(rejected(product(CUBLAS_OP_N, 2, &kZero), "null stream"));
  CHECK(rejected(cublasSetWorkspace(blas, workspace + 1, 256), "aligned"));
  cublasSetWorkspace(blas, workspace, 256);
  cublasSetStream(blas, stream);
  CHECK(rejected(product(CUBLAS_OP_N, 2, &kZero), "discarded the workspace"));
  cublasSetWorkspace(blas, workspace, 256);
  CHECK(rejected(product(CUBLAS_OP_N, 1, &kZero), "leading dimension"));
  CHECK(rejected(product(CUBLAS_OP_N, 3, &kZero), "overruns"));
  CHECK(rejected(product(CUBLAS_OP_N, 2, b), "host memory"));

  product(CUBLAS_OP_N, 2, &kZero);
  cublasSetMathMode(blas, CUBLAS_TF32_TENSOR_OP_MATH);
  product(CUBLAS_OP_T, 2, &kOne);
  cudaStreamSynchronize(stream);
  CHECK(first(2, c) == Floats{31 + 21, 42 + 43});
  CHECK(counts().gemms == 2);
  CHECK(counts().tf32_gemms == 1);
}

TEST_CASE("convolutions check their shapes, algorithms and workspace", "[standin]") {
  const Fresh fresh;
  const cudaStream_t stream = new_stream();
  cudnnHandle_t dnn = nullptr;
  cudnnTensorDescriptor_t x_desc = nullptr, y_desc = nullptr;
  cudnnFilterDescriptor_t w_desc = nullptr;
  cudnnConvolutionDescriptor_t conv = nullptr;
  cudnnCreate(&dnn);
  cudnnSetStream(dnn, stream);
  cudnnCreateTensorDescriptor(&x_desc);
  cudnnCreateTensorDescriptor(&y_desc);
  cudnnCreateFilterDescriptor(&w_desc);
  cudnnCreateConvolutionDescriptor(&conv);
  const auto set = [](cudnnTensorDescriptor_t tensor, int n, int width) {
    return cudnnSetTensor4dDescriptor(tensor, CUDNN_TENSOR_NHWC, CUDNN_DATA_FLOAT, n, 1, 1, width);
  };
  CHECK(rejected(set(x_desc, 0, 3), "positive"));
  CHECK(rejected(set(x_desc, 1 << 16, 1 << 15), "2^31"));
  set(x_desc, 1, 3);
  set(y_desc, 1, 3);
  cudnnSetFilter4dDescriptor(w_desc, CUDNN_DATA_FLOAT, CUDNN_TENSOR_NHWC, 1, 1, 1, 2);
  cudnnSetConvolution2dDescriptor(conv, 0, 0, 1, 1, 1, 1, CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT);

  float *x = new_floats(3, {1, 2, 3}), *w = new_floats(2, {1, 10}), *y = new_floats(2, {0, 0});
  float* workspace = new_floats(256);
  const auto forward = [&](cudnnConvolutionFwdAlgo_t algorithm, size_t bytes) {
    return cudnnConvolutionForward(dnn, &kOne, x_desc, x, w_desc, w, conv, algorithm, workspace, bytes, &kZero, y_desc,
                                   y);
  };
  CHECK(rejected(forward(CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM, 0), "but is 1x1x1x2"));
  set(y_desc, 1, 2);

  std::array<cudnnConvolutionFwdAlgoPerf_t, 8> found{};
  int count = 0;
  cudnnFindConvolutionForwardAlgorithmEx(dnn, x_desc, x, w_desc, w, conv, y_desc, y, 8, &count, found.data(), workspace,
                                         1024);
  REQUIRE(count == 5);
  CHECK(std::isnan(y[0]));
  CHECK(found[0].determinism == CUDNN_NON_DETERMINISTIC);
  CHECK(rejected(forward(found[1].algo, found[1].memory - 1), "bytes of workspace"));
  CHECK(rejected(forward(found[3].algo, found[3].memory), "overruns"));
  CHECK(rejected(forward(found[4].algo, 0), "not supported"));

  workspace[0] = 0;
  forward(found[0].algo, 0);
  cudnnSetConvolutionMathType(conv, CUDNN_FMA_MATH);
  forward(found[1].algo, found[1].memory);
  cudnnConvolutionBackwardData(dnn, &kOne, w_desc, w, y_desc, y, conv, CUDNN_CONVOLUTION_BWD_DATA_ALGO_1, nullptr, 0,
                               &kOne, x_desc, x);
  cudnnConvolutionBackwardFilter(dnn, &kOne, x_desc, x, y_desc, y, conv, CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1, nullptr,
                                 0, &kZero, w_desc, w);
  cudaStreamSynchronize(stream);
  CHECK(first(2, y) == Floats{21, 32});
  CHECK(first(3, x) == Floats{22, 244, 323});
  CHECK(first(2, w) == Floats{22 * 21 + 244 * 32, 244 * 21 + 323 * 32});
  CHECK(std::isnan(workspace[0]));
  CHECK(counts().convolutions == 4);
  CHECK(counts().tf32_convolutions == 1);
  CHECK(counts().nondeterministic_convolutions == 1);
}

}  // namespace
}  // namespace soybean::standin
