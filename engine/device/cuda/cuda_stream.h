#pragma once

#include "engine/device/cuda/cuda_calls.h"

namespace soybean {

/// Belongs to the GPU that is current when it is made.
class CudaEvent final : public Event {
 public:
  CudaEvent() : CudaEvent(false) {}
  /// A `timed` event is slower.
  explicit CudaEvent(bool timed);
  cudaEvent_t get() const { return event_.get(); }
  bool reached() const;

 private:
  Owned<cudaEvent_t, cudaEventDestroy> event_;
};

/// Belongs to the GPU that is current when it is made. Tasks run at once, and queue their work on it.
class CudaStream final : public Stream {
 public:
  /// An urgent stream's blocks are scheduled ahead of the others'.
  explicit CudaStream(bool urgent);
  cudaStream_t get() const { return stream_.get(); }

  void submit(Task& task) override;
  void record(Event& event) override;
  void wait(Event& event) override;
  void apply(const BoxOp& op) override;
  void copy_runs(std::span<const BoxOp> copies) override;
  void copy(void* target, const void* source, int64_t bytes) override;

 private:
  Owned<cudaStream_t, cudaStreamDestroy> stream_;
};

/// `stream` must be a CudaStream.
inline cudaStream_t native_stream(Stream& stream) { return static_cast<CudaStream&>(stream).get(); }

}  // namespace soybean
