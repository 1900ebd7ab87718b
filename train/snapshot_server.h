#pragma once

#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "engine/runtime/state_store.h"

namespace soybean {

/// Lets one rank fetch a whole tensor alone, as it was when all ranks took a snapshot of it. Each rank keeps only its
/// own pieces, and a thread that sends them when asked, whatever the rank is doing then.
///
/// Every rank of a job makes one, and calls `take` and `close` in the same order. Any thread may make the other calls.
class SnapshotServer {
 public:
  /// `job` must outlive it.
  explicit SnapshotServer(Job& job);
  SnapshotServer(const SnapshotServer&) = delete;
  SnapshotServer& operator=(const SnapshotServer&) = delete;
  /// Without a `close`, it abandons the job.
  ~SnapshotServer();

  /// Copies this rank's pieces of tensors that pass `has_exact`, and returns the snapshot's number.
  int64_t take(StateStore& store, const std::vector<std::string>& names);
  /// Fills `whole` with a snapshot's tensor, which is known by its place among the names. Throws RunError if another
  /// rank does not answer, or the job has failed.
  void fetch(int64_t snapshot, int64_t tensor, const Shape& shape, float* whole);
  /// This rank wants no more of a snapshot. Its memory is freed when no rank does.
  void release(int64_t snapshot);
  /// Serves the other ranks until they have called it too. Throws RunError on the leader, after the job's timeout.
  void close();

 private:
  struct Request {
    enum class Kind : int64_t { Fetch, Release, Close };
    Kind kind = Kind::Fetch;
    int64_t snapshot = 0;
    int64_t tensor = 0;
  };
  struct Pieces {
    std::vector<Box> boxes;
    std::vector<HostTensor> values;
  };
  struct Snapshot {
    std::vector<Pieces> tensors;
    /// How many ranks have yet to release it.
    int users = 0;
  };

  void serve();
  void answer(int rank, const Request& request);
  void tell_others(Request request);
  std::shared_ptr<Snapshot> find(int64_t snapshot);
  void note_release(int64_t snapshot);

  Job& job_;
  int64_t taken_ = 0;
  /// Guards `snapshots_` and their counts of users.
  std::mutex mutex_;
  std::map<int64_t, std::shared_ptr<Snapshot>> snapshots_;
  /// Held for a whole fetch, since replies do not say what they answer.
  std::mutex fetching_;
  std::future<void> serving_;
};

}  // namespace soybean
