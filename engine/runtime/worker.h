#pragma once

#include <deque>
#include <map>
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
  /// Opens the device. `backend` must outlive the worker. With a `clock`, each instruction is timed by it, and only one
  /// step may be under way.
  Worker(Backend& backend, int index, std::optional<Stopwatch> clock);

  int index() const { return index_; }
  Device& device() const { return *device_; }

  // A new program goes through these calls in this order, each once all workers are through the one before.

  void connect(const Connections& connections);
  /// Prepares the program's kernels. The program must last until it is dropped.
  void bind(int number, const Program& program);
  /// How much more memory `fit_arena` will take, with the kernels' workspace.
  int64_t wanted_bytes() const;
  /// Takes a larger arena if any program needs one. That discards all recordings.
  void fit_arena();
  void warm_up(int number);
  /// Says where the state store has each of a program's persistent buffers.
  void place(int number, std::vector<std::byte*> stored) { programs_.at(number).stored = std::move(stored); }
  /// Tells the kernels of every program that is new, or whose arena has moved, where their operands are.
  void locate();
  /// Records for replay every program that is not yet recorded. Returns why it could not, or nothing.
  std::string record();

  void drop(int number) { programs_.erase(number); }
  void free_arena();
  bool has_recordings() const;
  void discard_recordings();

  /// Feeds and starts a step. A `slot` is free again once `finish` has been called for it.
  void start(int program, int slot, const StepState& state, int64_t first_sample, const Feed& feed, bool poison);
  void finish(int program, int slot);
  const StepOutcome& outcome(int slot) const { return slots_[slot].outcome; }

  ElementPointer address_of(int program, const Placement& placement) const;
  /// Lets `access` read or write a tile as float32 in host memory. No step may be under way. For a CPU worker, any
  /// thread may call it.
  void access_tile(ElementPointer tile, int64_t count, bool writes, FunctionRef<void(float*)> access);

  /// Waits until the device has stopped, whether or not its work failed.
  void halt() noexcept;

 private:
  /// What programs need of the arena and of host memory.
  struct Needs {
    ArenaSize regions;
    /// The bytes of workspace for each lane.
    std::array<int64_t, 2> workspaces{};
    int64_t results = 0;
    int64_t passes = 1;

    void cover(const Needs& other);
    bool operator==(const Needs&) const = default;
  };

  struct LoadedProgram {
    const DeviceProgram* program = nullptr;
    std::span<const int64_t> first_samples;
    Needs needs;
    /// The address of each persistent buffer, as in a StepContext.
    std::vector<std::byte*> stored;
    bool is_located = false;
    std::deque<BoundInstruction> tasks;
    /// An event for each instruction that the other lane waits for.
    std::vector<std::unique_ptr<Event>> events;
    /// A recording for each slot; empty where steps are not replayed.
    std::vector<std::unique_ptr<Recording>> recordings;
    /// The bytes that the communicator counted when the program was recorded.
    int64_t recorded_bytes = 0;
  };

  struct Block {
    Memory memory;
    int64_t bytes = 0;
  };

  struct Slot {
    Memory results;
    std::unique_ptr<Event> done;
    StepOutcome outcome;
  };

  /// The needs of every program, and at least what the present arena provides.
  Needs all_needs() const;
  std::array<int64_t, 3> block_bytes(const Needs& needs) const;
  /// Forgets all that depends on where the arena is.
  void unsettle();
  void select(const LoadedProgram& loaded, int slot);
  /// Gives the lanes a program's instructions, and returns the bytes that those move.
  int64_t queue(LoadedProgram& loaded);
  void poison_scratch();
  /// Makes the lane `later` wait for all that `earlier` has been given.
  void order(Lane earlier, Lane later);

  Backend& backend_;
  int index_;
  std::unique_ptr<Device> device_;
  /// What the arena provides.
  Needs size_;
  /// The inputs, the workspaces, and the accumulators with the scratch. Each grows by itself, since a shorter step may
  /// need more of a small one.
  std::array<Block, 3> arena_;
  std::optional<InputSlots> inputs_;
  std::vector<Slot> slots_;
  std::unique_ptr<Event> boundary_;
  std::optional<Stopwatch> clock_;
  /// The start of a timed step, on the device and by the clock.
  std::unique_ptr<Timestamp> origin_;
  double origin_seconds_ = 0;
  StepContext context_;
  std::map<int, LoadedProgram> programs_;
  std::unique_ptr<Communicator> communicator_;
};

}  // namespace soybean
