#pragma once

#include <optional>
#include <vector>

#include "engine/runtime/bound_instruction.h"
#include "engine/runtime/feed.h"

namespace soybean {

/// Brings each step's inputs into a worker's arena. A GPU gets them, and the step's numbers, on its input lane while
/// the step before is still running.
class InputSlots {
 public:
  /// The device memory needed for `slots` steps whose inputs have `bytes` each, in up to `passes` passes.
  static int64_t memory_bytes(const Device& device, int slots, int64_t bytes, int64_t passes);
  /// `memory` is the start of a block of `memory_bytes`.
  InputSlots(Device& device, int worker, int slots, int64_t bytes, int64_t passes, std::byte* memory);

  /// Points `context` at a slot.
  void select(int slot, StepContext& context) const;
  /// Fills a slot that no step is using, and makes the compute lane wait for that.
  void load(int slot, const DeviceProgram& program, StepContext& context, const Feed& feed);
  /// Starts each of its own kernels once.
  void warm_up(const DeviceProgram& program);

 private:
  struct Slot {
    /// The inputs, the updates' settings, then each pass's PassState.
    Memory staging;
    /// The updates' settings, on a CPU.
    std::vector<UpdateSettings> updates;
    std::unique_ptr<Event> fed;
    /// The program and first sample that the slot was last filled for, by a feed that repeats.
    std::optional<std::pair<const DeviceProgram*, int64_t>> holds;
  };

  std::byte* region(int slot) const { return memory_ + slot * (bytes_ + state_bytes_); }
  /// Where an image's levels wait to be expanded. The input lane takes one at a time.
  std::byte* levels() const { return region(static_cast<int>(slots_.size())); }
  void load_input(int slot, const Placement& input, const Buffer& buffer, int64_t first_sample, const Feed& feed);

  Device& device_;
  int worker_;
  int64_t bytes_;
  int64_t state_bytes_;
  std::byte* memory_;
  std::vector<Slot> slots_;
};

}  // namespace soybean
