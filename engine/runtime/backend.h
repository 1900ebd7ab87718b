#pragma once

#include <memory>
#include <string>
#include <vector>

#include "engine/comm/communicator.h"
#include "engine/device/device.h"

namespace soybean {

/// A set of workers and the links between them, for one Executor.
class Backend {
 public:
  virtual ~Backend() = default;

  /// The ranks that share the workers out, equally and in order.
  virtual Job& job() const = 0;
  /// The number of workers on all ranks. The calls below are for this rank's workers.
  virtual int workers() const = 0;
  /// For people: "2 CPU workers with 1 thread each".
  virtual std::string description() const = 0;
  /// How many steps may be under way at once, and so how many copies of the input an arena holds.
  virtual int steps_in_flight() const = 0;

  /// Whether each program is recorded once and then replayed; its devices are Accelerators then. The same on all ranks.
  virtual bool replays() const { return false; }
  /// Whether the workers of a rank can use each other's memory as their own.
  virtual bool shares_memory() const { return false; }
  /// Whether images should be fed as 8-bit levels. That rounds a resized image, and sends a quarter of the bytes.
  virtual bool wants_levels() const { return false; }
  /// Throws InputError, with the need and what is free, unless each worker can have `bytes[worker]` more.
  virtual void require_memory(const std::vector<int64_t>& bytes) = 0;

  /// Each worker's thread calls these: `open`, then `connect` once every worker has opened, with the same
  /// `connections`.
  virtual std::unique_ptr<Device> open(int worker) = 0;
  virtual std::unique_ptr<Communicator> connect(int worker, Device& device, const Connections& connections) = 0;

  /// Makes every worker that waits for another throw Aborted. Any thread may call it.
  virtual void abort() = 0;
};

/// `workers` for each rank of `job`, on the host's cores and linked by shared memory within a rank. With `threads` 0
/// they share the cores equally.
std::unique_ptr<Backend> make_cpu_backend(int workers, int threads = 0,
                                          std::shared_ptr<Job> job = std::make_shared<Job>());

}  // namespace soybean
