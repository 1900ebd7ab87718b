#include <array>

#include "engine/device/cuda/cuda_context.h"
#include "engine/device/cuda/cuda_stream.h"

namespace soybean {
namespace {

/// What NVIDIA recommends for the current GPU: more from Hopper on.
int64_t cublas_workspace_bytes() {
  int gpu = 0;
  cudaDeviceProp properties{};
  SOYBEAN_CUDA(cudaGetDevice, &gpu);
  SOYBEAN_CUDA(cudaGetDeviceProperties, &properties, gpu);
  return int64_t{properties.major >= 9 ? 32 : 4} << 20U;
}

class CudaTimestamp final : public Timestamp {
 public:
  void set(Stream& stream) override { stream.record(event_); }
  double seconds_since(const Timestamp& earlier) const override {
    float milliseconds = 0;
    SOYBEAN_CUDA(cudaEventElapsedTime, &milliseconds, static_cast<const CudaTimestamp&>(earlier).event_.get(),
                 event_.get());
    return milliseconds / 1e3;
  }

 private:
  CudaEvent event_{true};
};

class CudaDevice final : public Device {
 public:
  // Transfers are urgent: their kernels are small, and a peer may be waiting for them.
  CudaDevice(const CudaSettings& settings, int64_t workspace_limit)
      : streams_{CudaStream(false), CudaStream(true), CudaStream(false)},
        context_(streams_[0], settings, workspace_limit) {}

  bool is_host() const override { return false; }

  Memory allocate(int64_t bytes) override {
    Memory memory = allocate_on_gpu(bytes);
    SOYBEAN_CUDA(cudaMemsetAsync, memory.get(), 0, bytes, streams_[0].get());
    synchronize();
    return memory;
  }

  Memory allocate_staging(int64_t bytes) override {
    void* memory = nullptr;
    SOYBEAN_CUDA(cudaHostAlloc, &memory, std::max(bytes, kAlignment), cudaHostAllocDefault);
    return {static_cast<std::byte*>(memory), Destroyer<cudaFreeHost>()};
  }

  Stream& stream(Lane lane) override { return streams_[static_cast<size_t>(lane)]; }
  std::unique_ptr<Event> make_event() override { return std::make_unique<CudaEvent>(); }
  std::unique_ptr<Timestamp> make_timestamp() override { return std::make_unique<CudaTimestamp>(); }
  bool reached(Event& event) override { return static_cast<CudaEvent&>(event).reached(); }

  void synchronize() override {
    for (const CudaStream& each : streams_) SOYBEAN_CUDA(cudaStreamSynchronize, each.get());
  }

  std::unique_ptr<Kernel> make_kernel(const Op& op, const Tile& tile) override {
    return op.cuda_kernel(tile, context_);
  }

 private:
  /// By Lane.
  std::array<CudaStream, 3> streams_;
  CudaContext context_;
};

}  // namespace

CudaContext::CudaContext(Stream& compute, const CudaSettings& settings, int64_t workspace_limit)
    : stream_(compute), settings_(settings), workspace_limit_(workspace_limit) {
  const int64_t workspace_bytes = cublas_workspace_bytes();
  cublas_workspace_ = allocate_on_gpu(workspace_bytes);
  cublasHandle_t cublas = nullptr;
  SOYBEAN_CUDA(cublasCreate, &cublas);
  cublas_.reset(cublas);
  // Setting the stream discards the workspace, so it comes first.
  SOYBEAN_CUDA(cublasSetStream, cublas, native_stream(compute));
  SOYBEAN_CUDA(cublasSetWorkspace, cublas, cublas_workspace_.get(), workspace_bytes);
  SOYBEAN_CUDA(cublasSetMathMode, cublas,
               settings.precision == Precision::Tf32 ? CUBLAS_TF32_TENSOR_OP_MATH : CUBLAS_DEFAULT_MATH);

  cudnnHandle_t cudnn = nullptr;
  SOYBEAN_CUDA(cudnnCreate, &cudnn);
  cudnn_.reset(cudnn);
  SOYBEAN_CUDA(cudnnSetStream, cudnn, native_stream(compute));
}

std::unique_ptr<Device> make_cuda_device(int gpu, const CudaSettings& settings, int64_t workspace_limit) {
  SOYBEAN_CUDA(cudaSetDevice, gpu);
  return std::make_unique<CudaDevice>(settings, workspace_limit);
}

}  // namespace soybean
