#include <array>

#include "engine/device/cuda/cuda_context.h"
#include "engine/device/cuda/cuda_stream.h"
#include "engine/device/cuda/pixels_body.h"
#include "engine/device/grids.h"

namespace soybean {
namespace {

int current_compute_capability() {
  int gpu = 0;
  cudaDeviceProp properties{};
  SOYBEAN_CUDA(cudaGetDevice, &gpu);
  SOYBEAN_CUDA(cudaGetDeviceProperties, &properties, gpu);
  return 10 * properties.major + properties.minor;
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

class CudaRecording final : public Recording {
 public:
  CudaRecording(cudaStream_t stream, FunctionRef<void()> queue) : stream_(stream) {
    Owned<cudaGraph_t, cudaGraphDestroy> graph;
    const auto end = [&](cudaGraph_t* made) { return cudaStreamEndCapture(stream, made); };
    SOYBEAN_CUDA(cudaStreamBeginCapture, stream, cudaStreamCaptureModeThreadLocal);
    try {
      queue();
    } catch (...) {
      cudaGraph_t part = nullptr;
      if (end(&part) == cudaSuccess) graph.reset(part);
      cudaGetLastError();
      throw;
    }
    create_into(graph, "cudaStreamEndCapture", end);
    // Without the flag, transfers would lose their stream's priority.
    create_into(executable_, "cudaGraphInstantiateWithFlags", cudaGraphInstantiateWithFlags, graph.get(),
                cudaGraphInstantiateFlagUseNodePriority);
    // The first launch would otherwise upload the graph, which allocates.
    SOYBEAN_CUDA(cudaGraphUpload, executable_.get(), stream);
  }

  void replay() override { SOYBEAN_CUDA(cudaGraphLaunch, executable_.get(), stream_); }

 private:
  cudaStream_t stream_;
  Owned<cudaGraphExec_t, cudaGraphExecDestroy> executable_;
};

class CudaDevice final : public Accelerator {
 public:
  // Transfers are urgent: their kernels are small, and a peer may be waiting for them.
  CudaDevice(const CudaSettings& settings, int64_t workspace_limit, std::shared_ptr<Notices> notices)
      : streams_{CudaStream(false), CudaStream(true), CudaStream(false)},
        context_(streams_[0], settings, workspace_limit, std::move(notices)) {}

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

  // PyTorch may map its memory itself, and only this call copies such memory between GPUs.
  void copy_with_gpu(int gpu, void* foreign, void* own, int64_t bytes, Way way) override {
    int own_gpu = 0;
    SOYBEAN_CUDA(cudaGetDevice, &own_gpu);
    if (way == Way::In) {
      SOYBEAN_CUDA(cudaMemcpyPeerAsync, own, own_gpu, foreign, gpu, bytes, streams_[0].get());
    } else {
      SOYBEAN_CUDA(cudaMemcpyPeerAsync, foreign, gpu, own, own_gpu, bytes, streams_[0].get());
    }
    SOYBEAN_CUDA(cudaStreamSynchronize, streams_[0].get());
  }

  std::unique_ptr<Recording> record(FunctionRef<void()> queue) override {
    return std::make_unique<CudaRecording>(streams_[0].get(), queue);
  }

  void expand_pixels(const std::byte* levels, const Box& box, const PixelScale& scale, float* values) override {
    launch_elementwise(PixelsBody{scale, static_cast<uint32_t>(box[1].begin), Divisor(box.size(1))},
                       Launch{checked_grid(box.size(0) * box.size(2), box.size(3) * box.size(1)),
                              ElementType::Float32,
                              {{reinterpret_cast<const float*>(levels)}, {values}},
                              &stream(Lane::Input)});
  }

 private:
  /// One stream for each Lane.
  std::array<CudaStream, 3> streams_;
  CudaContext context_;
};

}  // namespace

CudaContext::CudaContext(Stream& compute, const CudaSettings& settings, int64_t workspace_limit,
                         std::shared_ptr<Notices> notices)
    : stream_(compute),
      settings_(settings),
      workspace_limit_(workspace_limit),
      compute_capability_(current_compute_capability()),
      // What NVIDIA recommends: more from Hopper on.
      cublas_workspace_bytes_(size_t{compute_capability_ >= 90 ? 32U : 4U} << 20U),
      cublas_workspace_(allocate_on_gpu(static_cast<int64_t>(cublas_workspace_bytes_))),
      notices_(std::move(notices)) {
  create_into(cublas_, "cublasCreate", SOYBEAN_LAZY(cublasCreate));
  // Setting the stream discards the workspace, so it comes first.
  SOYBEAN_LIBRARY(cublasSetStream, cublas(), native_stream(compute));
  SOYBEAN_LIBRARY(cublasSetWorkspace, cublas(), cublas_workspace_.get(), cublas_workspace_bytes_);
  // A long sum that is made in parts must add those in float32 too.
  const int math = settings.precision == Precision::Tf32 ? CUBLAS_TF32_TENSOR_OP_MATH : CUBLAS_DEFAULT_MATH;
  SOYBEAN_LIBRARY(cublasSetMathMode, cublas(),
                  static_cast<cublasMath_t>(math | CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));

  create_into(cudnn_, "cudnnCreate", SOYBEAN_LAZY(cudnnCreate));
  SOYBEAN_LIBRARY(cudnnSetStream, cudnn(), native_stream(compute));
}

std::unique_ptr<Device> make_cuda_device(int gpu, const CudaSettings& settings, int64_t workspace_limit,
                                         std::shared_ptr<Notices> notices) {
  SOYBEAN_CUDA(cudaSetDevice, gpu);
  return std::make_unique<CudaDevice>(settings, workspace_limit, std::move(notices));
}

}  // namespace soybean
