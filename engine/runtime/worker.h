#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "engine/core/function_ref.h"
#include "engine/core/stopwatch.h"
#include "engine/runtime/backend.h"
#include "engine/runtime/bound_instruction.h"
#include "engine/runtime/feed.h"
#include "engine/runtime/input_slots.h"
#include "engine/runtime/step_reports.h"

namespace soybean {

/// One device's part of an Executor. Only its own thread calls it.
class Worker {
 public:
  /// Opens the device and prepares every kernel. `backend` and `programs` must outlive the worker. With a
  /// `clock`, each instruction is timed by it, and only one step may be under way.
  Worker(Backend& backend, int index, std::span<const Program> programs, std::optional<Stopwatch> clock);

  /// The arena and the kernels' workspace.
  int64_t memory_bytes() const;
  // These come in this order, each once all workers are through the one before.
  void connect(const Connections& connections);
  void allocate();
  /// Records every program for replay. Returns why it could not, or nothing.
  std::string record();
  void discard_recordings();

  /// Feeds and starts a step. A `slot` is free again once `finish` has been called for it.
  void start(int program, int slot, const StepState& state, int64_t first_sample, const Feed& feed, bool poison);
  void finish(int program, int slot);
  const StepOutcome& outcome(int slot) const { return slots_[slot].outcome; }

  ElementPointer address_of(int program, const Placement& placement) const {
    return context_.resolve(*programs_[program].program, placement.data);
  }
  /// Lets `access` read or write a tile as float32 in host memory. No step may be under way.
  void access_tile(int program, const Placement& placement, bool write, FunctionRef<void(float*)> access);

  /// Waits until the device has stopped, whether or not its work failed.
  void halt() noexcept;

 private:
  struct LoadedProgram {
    const DeviceProgram* program = nullptr;
    std::span<const int64_t> first_samples;
    std::deque<BoundInstruction> tasks;
    /// For the instructions that the other lane waits for.
    std::vector<std::unique_ptr<Event>> events;
    /// By slot; empty where steps are not replayed.
    std::vector<std::unique_ptr<Recording>> recordings;
    /// What the communicator counted when it was recorded.
    int64_t recorded_bytes = 0;
  };

  struct Slot {
    Memory results;

    std::unique_ptr<Event> done;
    StepOutcome outcome;
  };

  int64_t input_bytes() const;
  void warm_up();
  /// Gives the lanes a program's instructions, and returns the bytes that those move.
  int64_t queue(LoadedProgram& loaded);
  void poison_scratch();
  /// Makes the lane `later` wait for all that `earlier` has been given.
  void order(Lane earlier, Lane later);

  Backend& backend_;
  int index_;
  std::unique_ptr<Device> device_;
  ArenaSize size_;
  std::array<int64_t, 2> workspace_bytes_{};
  int64_t result_bytes_ = 0;
  int64_t most_passes_ = 1;
  Memory arena_;
  std::optional<InputSlots> inputs_;
  std::vector<Slot> slots_;
  std::unique_ptr<Event> boundary_;
  std::optional<Stopwatch> clock_;
  /// The start of a timed step, on the device and by the clock.
  std::unique_ptr<Timestamp> origin_;
  double origin_seconds_ = 0;
  StepContext context_;
  std::vector<LoadedProgram> programs_;
  std::unique_ptr<Communicator> communicator_;
};

}  // namespace soybean
