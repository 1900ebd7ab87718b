#pragma once

#include <array>
#include <memory>
#include <vector>

#include "engine/comm/communicator.h"
#include "engine/device/device.h"
#include "engine/program/batch.h"
#include "engine/program/program.h"

namespace soybean {

/// What a worker's instructions run against. It changes only between steps.
struct StepContext {
  /// The start of each Region but the persistent one, whose buffers each have their address in `stored`.
  std::array<std::byte*, 4> regions{};
  std::span<std::byte* const> stored;
  /// The kernels' workspace in each lane.
  std::array<std::byte*, 2> workspaces{};
  StepState state;
  int64_t first_sample = 0;
  /// Where each pass of the running program starts, counted from `first_sample`.
  std::span<const int64_t> first_samples;
  /// On a GPU, the state of each of the program's passes, in the GPU's own memory.
  const PassState* on_device = nullptr;
  /// The updates' settings, in the device's memory.
  const UpdateSettings* updates = nullptr;
  Communicator* communicator = nullptr;

  ElementPointer resolve(const DeviceProgram& program, Address address) const;
};

/// When an instruction ran, in seconds.
struct Span {
  double begin = 0;
  double end = 0;
};

/// An instruction with its kernel, ready for a stream. The arguments must outlive it.
class BoundInstruction final : public Task {
 public:
  BoundInstruction(const DeviceProgram& program, const Instruction& instruction, Device& device,
                   const StepContext& context, bool timed);

  /// Comes before any run, and again whenever the arena or a persistent buffer has moved. It may block.
  void locate(Stream& stream);
  void run(Stream& stream) override;
  const std::string& label() const override { return instruction_.label; }

  const Instruction& instruction() const { return instruction_; }
  int64_t workspace_bytes() const { return kernels_.empty() ? 0 : kernels_.front()->workspace_bytes(); }
  /// When a timed instruction ran. It must have finished.
  Span span_since(const Timestamp& origin) const {
    return {begin_->seconds_since(origin), end_->seconds_since(origin)};
  }

 private:
  void perform(const Compute& compute, Stream& stream);
  void perform(const ComputeBatch& batch, Stream& stream);
  void perform(const LocalCopy& copy, Stream& stream);
  void perform(const Collective& collective, Stream& stream);
  void perform(const SendRecv& exchange, Stream& stream);
  KernelArgs arguments(const Compute& compute, Stream& stream) const;
  ElementPointer resolve(Address address) const { return context_.resolve(program_, address); }

  const DeviceProgram& program_;
  const Instruction& instruction_;
  const StepContext& context_;
  /// One kernel for each op, unless a GPU runs them all as one batch.
  std::vector<std::unique_ptr<Kernel>> kernels_;
  std::unique_ptr<BatchKernel> batch_kernel_;
  /// A copy's steps, if they can all run at once; otherwise empty.
  std::vector<BoxOp> runs_;
  std::unique_ptr<Timestamp> begin_;
  std::unique_ptr<Timestamp> end_;
  std::vector<Message> sends_;
  std::vector<Message> receives_;
};

}  // namespace soybean
