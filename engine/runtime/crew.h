#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "engine/runtime/backend.h"
#include "engine/runtime/thread_pool.h"
#include "engine/runtime/worker.h"

namespace soybean {

/// This rank's workers, each with its thread, and the ways to reach their memory between steps. One thread calls it.
class Crew {
 public:
  /// `backend` must outlive it. No device is opened yet.
  explicit Crew(Backend& backend);
  Crew(const Crew&) = delete;
  Crew& operator=(const Crew&) = delete;

  Job& job() const { return backend_.job(); }
  /// The number of workers on all ranks.
  int size() const { return static_cast<int>(workers_.size()); }
  /// The numbers of this rank's workers.
  Range local() const { return job().workers(size() / job().size()); }
  int rank_of(int worker) const { return static_cast<int>(worker / local().size()); }
  /// Whether the workers of a rank can use each other's memory as their own.
  bool shares_memory() const { return backend_.shares_memory(); }
  bool is_open() const { return workers_[local().begin] != nullptr; }
  bool is_on_host() const { return workers_[local().begin]->device().is_host(); }

  /// With a `clock`, each instruction is timed by it.
  void open(std::optional<Stopwatch> clock);
  /// Stops every device, then has each worker's thread call `release` and destroy its worker.
  void close(FunctionRef<void(Worker&)> release);

  /// Runs `task` on the thread of each of this rank's workers. If one throws, the crew is of no more use.
  void run(FunctionRef<void(Worker&)> task);
  /// As `run`, for a task that waits for no other worker. An InputError from it is thrown on every rank, and the crew
  /// goes on working.
  void attempt(FunctionRef<void(Worker&)> task);

  /// Lets `access` read or write a tile of one of this rank's workers, as float32 in host memory. A CPU worker's thread
  /// takes no part, so this works in a forked process too.
  void access(int worker, ElementPointer tile, int64_t count, bool writes, FunctionRef<void(float*)> access);
  /// Calls `read` on the leading rank, whichever rank has the worker. All ranks call this at once.
  void collect(int worker, ElementPointer tile, int64_t count, std::string_view name, FunctionRef<void(float*)> read);
  /// The opposite of `collect`: the leading rank calls `write`, whichever rank has the worker.
  void hand_out(int worker, ElementPointer tile, int64_t count, std::string_view name, FunctionRef<void(float*)> write);

  /// One of this rank's workers.
  const Worker& operator[](int worker) const { return *workers_[worker]; }

 private:
  Backend& backend_;
  /// Null for other ranks' workers.
  std::vector<std::unique_ptr<Worker>> workers_;
  ThreadPool threads_;
};

}  // namespace soybean
