#include "engine/device/cuda/cuda_stream.h"

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#define SOYBEAN_NVTX(call) call
#else
#define SOYBEAN_NVTX(call)
#endif

#include "engine/device/cuda/box_op_body.h"
#include "engine/device/cuda/launch.h"
#include "engine/device/grids.h"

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

void launch_box_op(const BoxOp& op, Stream& stream) {
  Launch launch{checked_grid(op.row_count(), op.length),
                ElementType::Float32,
                {{op.first.as<float>(), op.second.as<float>()}, {op.target.as<float>()}},
                &stream};
  if (op.target.type == ElementType::Int32)
    return launch_elementwise(ExactBoxOpBody<int32_t>{BoxRows(op), op.reduction, op.fill}, launch);
  if (op.target.type == ElementType::UInt8)
    return launch_elementwise(ExactBoxOpBody<uint8_t>{BoxRows(op), op.reduction, op.fill}, launch);
  if (op.target.type == ElementType::Float64)
    return launch_elementwise(ExactBoxOpBody<double>{BoxRows(op), op.reduction, op.fill}, launch);
  if (op.target.type == ElementType::Float16 || op.first.type == ElementType::Float16)
    return launch_elementwise(Float16CopyBody{BoxRows(op), op.first.type, op.target.type, op.fill}, launch);

  launch.type = narrower(op.target.type, narrower(op.first.type, op.second.type));
  for (int level = 0; level < op.depth; ++level) {
    const int64_t steps = op.target_steps[level] | op.first_steps[level] | op.second_steps[level];
    launch.one_by_one = launch.one_by_one || steps * element_bytes(launch.type) % 16 != 0;
  }
  const auto is_narrow = [](ConstElementPointer tile) { return tile.type == ElementType::BFloat16; };
  launch_elementwise(
      BoxOpBody{BoxRows(op), {is_narrow(op.first), is_narrow(op.second), is_narrow(op.target)}, op.reduction, op.fill},
      launch);
}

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
  } else if (op.row_count() == 1 && op.first.bytes != nullptr && op.second.bytes == nullptr &&
             op.first.type == op.target.type) {
    copy(op.target.bytes, op.first.bytes, bytes);
  } else {
    launch_box_op(op, *this);
  }
}

void CudaStream::copy_runs(std::span<const BoxOp> copies) {
  CopyRunsBody body{};
  Launch launch{{0, 0}, ElementType::Float32, {}, this};
  for (const BoxOp& op : copies) {
    if (copies.size() == 1 || op.first.type != op.target.type || op.target.type == ElementType::UInt8) {
      apply(op);
    } else if (op.length > 0) {
      const int64_t words = op.length * element_bytes(op.target.type) / 2;
      body.runs[launch.grid.rows++] = {op.target.as<uint16_t>(), op.first.as<uint16_t>(), words};
      launch.grid.columns = std::max(launch.grid.columns, divide_up(words, CopyRunsBody::kSpotWords));
    }
    if (launch.grid.rows == 0 || (launch.grid.rows < std::ssize(body.runs) && &op != &copies.back())) continue;
    launch_elementwise(body, launch);
    launch.grid = {0, 0};
  }
}

void CudaStream::copy(void* target, const void* source, int64_t bytes) {
  if (bytes > 0) SOYBEAN_CUDA(cudaMemcpyAsync, target, source, bytes, cudaMemcpyDefault, get());
}

}  // namespace soybean
