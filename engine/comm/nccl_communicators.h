#pragma once

#include <nccl.h>

#include <atomic>
#include <map>
#include <mutex>

#include "engine/comm/nccl_network.h"
#include "engine/comm/watchdog.h"
#include "engine/device/cuda/libraries.h"

namespace soybean {

/// Throws RunError, naming `call`, unless the result is success.
void check_nccl(ncclResult_t result, const char* call);
#define SOYBEAN_NCCL(function, ...) ::soybean::check_nccl(SOYBEAN_LAZY(function)(__VA_ARGS__), #function)

struct NcclNetwork::Shared {
  Job* job = nullptr;
  int workers = 0;
  double timeout_seconds = 0;
  ncclUniqueId id{};
  std::atomic<bool> aborted = false;
};

/// One worker's communicators, from their making to their end.
///
/// They block, since on one that does not, NCCL starts a thread for every call. A call that blocks has no deadline, so
/// a watchdog keeps it: it aborts them, which frees a GPU that is stuck in a transfer, and with it the worker's thread.
class NcclCommunicators {
 public:
  /// Call it with the worker's GPU current. It returns once all workers have made their communicators.
  NcclCommunicators(std::shared_ptr<NcclNetwork::Shared> shared, int worker, const Connections& connections);
  NcclCommunicators(const NcclCommunicators&) = delete;
  NcclCommunicators& operator=(const NcclCommunicators&) = delete;
  ~NcclCommunicators();

  /// Makes a communicator for each group that is new. All workers call it at once.
  void extend(const Connections& connections);

  ncclComm_t world() const { return all_.front(); }
  ncclComm_t of(const std::vector<int>& group) const { return by_group_.at(group); }
  /// All the workers that this one ever talks to, as in "workers 1, 2".
  std::string partners() const;

  /// Calls `work` under the watchdog's deadline.
  void guard(FunctionRef<void()> work);
  /// Calls `calls`, which use the communicators, unless they have been aborted.
  void use(FunctionRef<void()> calls);
  /// Throws RunError if a transfer has failed.
  void check();
  /// Aborts the communicators. Any CUDA graph that holds their calls must be destroyed, or this waits for it.
  void abort() noexcept;
  /// Throws RunError.
  [[noreturn]] void give_up_on(const std::string& what) const;

 private:
  void open();
  void split(const Connections& connections);
  void rescue();
  void require_not_overdue() const;
  std::string gave_up_on(const std::string& what) const;

  std::shared_ptr<NcclNetwork::Shared> shared_;
  int worker_;
  int gpu_ = 0;
  std::set<int> partners_;
  /// The groups that have a communicator, whether or not this worker is in them.
  std::set<std::vector<int>> groups_;
  /// The communicator of all workers, then those of this worker's groups.
  std::vector<ncclComm_t> all_;
  std::map<std::vector<int>, ncclComm_t> by_group_;
  /// Held by a thread that is inside NCCL.
  std::mutex in_use_;
  /// Whether all communicators have been made, and none ended.
  std::atomic<bool> live_ = false;
  std::atomic<bool> overdue_ = false;
  Watchdog watchdog_;
};

}  // namespace soybean
