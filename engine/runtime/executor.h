#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "engine/runtime/backend.h"
#include "engine/runtime/crew.h"
#include "engine/runtime/feed.h"
#include "engine/runtime/state_store.h"
#include "engine/runtime/step_reports.h"

namespace soybean {

/// Runs programs, with a thread and an arena per worker. Programs come and go. The devices, their connections, their
/// tuned kernels and the state store stay, and all programs share one arena, which is as large as the largest needs.
///
/// One thread calls it. Once a call has thrown because a worker failed, the executor can only be destroyed. With
/// several ranks, each makes an executor and the same calls to it, and runs its own workers.
class Executor {
 public:
  /// It loads any `programs`, whose numbers start at 0. With `timed`, each instruction is timed.
  explicit Executor(std::unique_ptr<Backend> backend, std::vector<Program> programs = {}, bool timed = false);
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;
  ~Executor();

  const Backend& backend() const { return *backend_; }
  Job& job() const { return backend_->job(); }
  /// The numbers of this rank's workers.
  Range local_workers() const { return crew_.local(); }
  StateStore& state() { return state_; }

  /// Prepares programs, and returns the first of their consecutive numbers. It throws InputError, and loses nothing, if
  /// they do not fit in memory. No step may be unfinished during `load`, `unload` or `vacate`.
  int load(std::vector<Program>&& programs);
  void unload(int program);
  /// With no program loaded, frees the arenas and moves the state to the host, until a program needs it again.
  void vacate();
  const Program& program(int number) const { return loaded_.at(number).program; }
  const StateStore::Lease& lease(int program) const { return loaded_.at(program).lease; }

  /// Starts a step; `feed` is not used after this returns. Up to `steps_in_flight()` may be unfinished.
  /// A micro-batch, unless a pipeline interleaves it with others, is a step of its own here, whose inputs start at
  /// `first_sample` of the feed's.
  void start(int program, const StepState& state, const Feed& feed, int64_t first_sample = 0);
  /// Waits for the oldest unfinished step. The result, the same on every rank, is valid until the next call.
  /// `asks_to_stop` is called once this rank's workers are through, and its answer is in every rank's result.
  const StepResult& finish(FunctionRef<bool()> asks_to_stop = [] { return false; });
  int steps_in_flight() const { return timed_ ? 1 : backend_->steps_in_flight(); }
  int unfinished() const { return static_cast<int>(started_ - finished_); }

  /// A float32 value that `program` keeps in one of its passes, after a step of it. Only the leading rank gets it.
  HostTensor read_kept(int program, int tensor, int pass = 0);

  /// Fills scratch memory with NaN before each step, so that a read of something never written shows.
  void poison_scratch() { poison_ = true; }

 private:
  struct Loaded {
    Program program;
    StateStore::Lease lease;

    Loaded(Program given, StateStore& state) : program(std::move(given)), lease(state.lease(program)) {}
  };

  /// Readies the programs from the number `first` on.
  void prepare(int first);
  /// Tells the workers where the state of the programs from `first` on lies.
  void place(int first);
  /// Throws InputError on every rank unless each worker can have so many bytes more.
  void require_memory(const std::vector<int64_t>& bytes, const Program& program);
  void record();
  void close();

  std::unique_ptr<Backend> backend_;
  Crew crew_;
  StateStore state_;
  StepReports reports_{crew_.size()};
  std::map<int, Loaded> loaded_;
  int next_number_ = 0;
  std::vector<int> slot_programs_;
  int64_t started_ = 0;
  int64_t finished_ = 0;
  bool timed_;
  bool replays_;
  bool poison_ = false;
};

}  // namespace soybean
