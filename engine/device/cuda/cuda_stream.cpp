#include "engine/device/cuda/cuda_stream.h"

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#define SOYBEAN_NVTX(call) call
#else
#define SOYBEAN_NVTX(call)
#endif

#include "engine/device/cuda/box_op_body.h"
#include "engine/device/cuda/launch.h"

namespace soybean {
namespace {

/// Names what a task queues, for Nsight.
class ProfilerRange {
 public:
  explicit ProfilerRange([[maybe_unused]] const std::string& name) { SOYBEAN_NVTX(nvtxRangePushA(name.c_str())); }
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
  ~ProfilerRange() { SOYBEAN_NVTX(nvtxRangePop()); }
};

}  // namespace

CudaEvent::CudaEvent(bool timed) {
  cudaEvent_t event = nullptr;
  SOYBEAN_CUDA(cudaEventCreateWithFlags, &event, timed ? cudaEventDefault : cudaEventDisableTiming);
  event_.reset(event);
}

bool CudaEvent::reached() const {
  const cudaError_t status = cudaEventQuery(get());
  if (status != cudaErrorNotReady) check_status(status, "work on the GPU");
  return status == cudaSuccess;
}

CudaStream::CudaStream(bool urgent) {
  int least = 0;
  int greatest = 0;
  SOYBEAN_CUDA(cudaDeviceGetStreamPriorityRange, &least, &greatest);
  cudaStream_t stream = nullptr;
  SOYBEAN_CUDA(cudaStreamCreateWithPriority, &stream, cudaStreamNonBlocking, urgent ? greatest : least);
  stream_.reset(stream);
}

void CudaStream::submit(Task& task) {
  const ProfilerRange range(task.label());
  task.run(*this);
}

void CudaStream::record(Event& event) { SOYBEAN_CUDA(cudaEventRecord, static_cast<CudaEvent&>(event).get(), get()); }

void CudaStream::wait(Event& event) {
  SOYBEAN_CUDA(cudaStreamWaitEvent, get(), static_cast<CudaEvent&>(event).get(), 0);
}

void CudaStream::apply(const BoxOp& op) {
  const int64_t count = op.row_count() * op.length;
  if (count == 0) return;
  const int64_t bytes = count * element_bytes(op.target.type);
  if (op.row_count() == 1 && op.first.bytes == nullptr && op.fill == 0) {
    SOYBEAN_CUDA(cudaMemsetAsync, op.target.bytes, 0, bytes, get());
  } else if (op.row_count() == 1 && op.first.bytes != nullptr && op.second.bytes == nullptr) {
    copy(op.target.bytes, op.first.bytes, bytes);
  } else {
    const Operands operands{{op.first.as<float>(), op.second.as<float>()}, {op.target.as<float>()}};
    with_element_type(op.target.type, [&]<typename T>(T) { launch(BoxOpBody<T>{op}, operands, count, *this); });
  }
}

void CudaStream::copy(void* target, const void* source, int64_t bytes) {
  if (bytes > 0) SOYBEAN_CUDA(cudaMemcpyAsync, target, source, bytes, cudaMemcpyDefault, get());
}

}  // namespace soybean
