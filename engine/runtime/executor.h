#pragma once

#include <memory>
#include <string>
#include <vector>

#include "engine/core/host_tensor.h"
#include "engine/runtime/backend.h"
#include "engine/runtime/bound_instruction.h"
#include "engine/runtime/feed.h"
#include "engine/runtime/step_reports.h"
#include "engine/runtime/thread_pool.h"

namespace soybean {

class Worker;

/// Runs programs that share their parameters, with a thread and an arena per worker. One thread calls it. Once a
/// call has thrown because a worker failed, the executor can only be destroyed.
///
/// With several ranks, each makes an executor of the same programs and the same calls to it, and runs its own workers.
class Executor {
 public:
  /// Throws InputError, before allocating, if the arenas do not fit. Parameters and optimizer state start at zero.
  /// One program must hold all of them.
  Executor(std::unique_ptr<Backend> backend, std::vector<Program> programs, bool timed = false);
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;
  ~Executor();

  const Backend& backend() const { return *backend_; }
  Job& job() const { return backend_->job(); }
  /// The numbers of this rank's workers.
  Range local_workers() const { return job().workers(backend_->workers() / job().size()); }
  const Program& program(int index) const { return programs_[index]; }

  /// Starts a step; `feed` is not used after this returns. Up to `steps_in_flight()` may be unfinished.
  /// A micro-batch, unless a pipeline interleaves it with others, is a step of its own here, whose inputs start at
  /// `first_sample` of the feed's.
  void start(int program, const StepState& state, const Feed& feed, int64_t first_sample = 0);
  /// Waits for the oldest unfinished step. The result, the same on every rank, is valid until the next call.
  /// `asks_to_stop` is called once this rank's workers are through, and its answer is in every rank's result.
  const StepResult& finish(FunctionRef<bool()> asks_to_stop = [] { return false; });
  int steps_in_flight() const { return timed_ ? 1 : backend_->steps_in_flight(); }
  int unfinished() const { return static_cast<int>(started_ - finished_); }

  /// Sets or gets a whole parameter or optimizer state, with no step unfinished. What is read, here and by
  /// `read_kept`, goes to the leading rank; the others get an empty tensor. It is what was written or trained in
  /// float32, even where the
  /// tiles are bfloat16.
  void write(const std::string& name, const HostTensor& tensor);
  HostTensor read(const std::string& name);
  /// As `write`, where only the leading rank has the tensor.
  void write_from_leader(const std::string& name, const HostTensor& tensor);

  /// What one of this rank's workers has of a parameter or state, in its device's memory. It may be read and written
  /// between steps, for as long as the executor lasts. What is written to a master must go to its parameter too.
  struct HeldTile {
    int worker = 0;
    Placement placement;
    ElementPointer data;
  };
  std::vector<HeldTile> held_tiles() const;

  /// Whether every copy of each element of a parameter has the same bits.
  bool copies_agree(const std::string& name);
  /// This rank's part of all parameters and optimizer state.
  struct Snapshot {
    /// By worker and name.
    using Tiles = std::vector<std::map<std::string, std::vector<float>>>;
    Tiles tiles;
    NamedTensors unrounded;
  };
  Snapshot snapshot();
  /// Takes over those of an executor of the same plan. Tensors that the snapshot lacks stay as they are.
  void restore(const Snapshot& snapshot);

  /// A float32 value that `program` keeps in one of its passes, after a step of it.
  HostTensor read_kept(int program, int tensor, int pass = 0);

  /// Fills scratch memory with NaN before each step, so that a read of something never written shows.
  void poison_scratch() { poison_ = true; }

 private:
  /// The worker's tile of a parameter or state, which may be empty.
  const Placement& find_persistent(int worker, const std::string& name) const;
  bool holds(const std::string& name) const;
  /// Whether its tiles are bfloat16.
  bool is_rounded(const std::string& name) const;
  Shape shape_of(const std::string& name) const;
  /// Sends the other ranks their tiles of a tensor that the leading one has.
  void hand_out(const std::string& name, const HostTensor& tensor);
  /// Calls `read` if the worker is this rank's.
  void read_tile(int worker, int program, const Placement& placement, FunctionRef<void(float*)> read);
  /// Calls `read` on the leading rank, whichever has the worker.
  void collect_tile(int worker, int program, const Placement& placement, FunctionRef<void(float*)> read);
  void prepare();
  void record();
  void close();

  std::unique_ptr<Backend> backend_;
  std::vector<Program> programs_;
  /// The one that holds every parameter and state.
  int fullest_ = 0;
  /// Null for those of other ranks.
  std::vector<std::unique_ptr<Worker>> workers_;
  /// One per program, so that no step allocates.
  std::vector<StepReports> reports_;
  /// The parameters that the devices have only as bfloat16, since no program here changes them. Only the leading rank
  /// has their values.
  NamedTensors unrounded_;
  std::vector<int> slot_programs_;
  int64_t started_ = 0;
  int64_t finished_ = 0;
  bool timed_;
  bool poison_ = false;
  ThreadPool threads_;
};

}  // namespace soybean
