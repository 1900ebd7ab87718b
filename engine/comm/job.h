#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "engine/core/box.h"
#include "engine/core/error.h"

namespace soybean {

/// Thrown in the workers that were waiting when another failed.
class Aborted : public std::runtime_error {
 public:
  Aborted() : std::runtime_error("stopped because another worker failed") {}
};

/// A wait for another rank that outlasted the job's timeout.
class Stalled : public RunError {
 public:
  using RunError::RunError;
  /// The whole message, once it is known what the wait was for.
  RunError during(std::string_view activity) const {
    return RunError("{}, in {}. Look for a rank that has hung, or raise --timeout.", what(), activity);
  }
};

/// One message to or from another rank. Messages of one tag between two ranks pair up in order.
struct MessageRequest {
  enum class Way { Out, In };

  Way way = Way::Out;
  int rank = 0;
  int tag = 0;
  void* data = nullptr;
  int64_t bytes = 0;
  /// How many of the first bytes have arrived, or may be written over. Only the job touches it.
  int64_t done = 0;
};

/// The tags of messages that pass beside the steps. The workers' tags count up from 1, and MPI's may end at 32767.
inline constexpr int kCheckpointTag = 32767;
inline constexpr int kSnapshotRequestTag = 32766;
inline constexpr int kSnapshotReplyTag = 32765;

/// The processes, or ranks, that run one command together. This class itself is a job of one. Ranks of one machine
/// are numbered consecutively, and rank 0 leads: it alone prints and writes.
///
/// Any thread may post, wait and pass, under a tag of its own. The other calls are collective: every rank makes them in
/// one order, from one thread at a time. A collective call throws InputError on every rank unless all give the same
/// `activity`.
class Job {
 public:
  struct Member {
    /// The launcher's number for the rank.
    int number = 0;
    std::string host;
  };

  Job() = default;
  Job(int rank, std::vector<Member> members) : rank_(rank), members_(std::move(members)) {}
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  virtual ~Job() = default;

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(members_.size()); }
  bool leads() const { return rank_ == 0; }

  /// "rank 1 on node7"
  std::string name(int rank) const;
  /// The ranks on this machine.
  Range neighbours() const;
  int machines() const;
  /// ", in 4 ranks on 2 machines", or nothing for a job of one.
  std::string in_words() const;
  /// The workers of this rank, where each has `each`.
  Range workers(int each) const { return {int64_t{rank_} * each, int64_t{rank_ + 1} * each}; }
  void set_timeout(double seconds) { timeout_seconds_ = seconds; }
  double timeout_seconds() const { return timeout_seconds_; }
  bool has_stalled() const { return stalled_; }

  /// Starts a request, which must stay where it is until it is done or the job is abandoned. Tag 0 is the job's own.
  void post(MessageRequest& request);
  /// Moves all posted requests along, mostly asleep, until the first `bytes` of this one are done. Throws Stalled if it
  /// makes no progress for the timeout, and Aborted once the job is abandoned.
  void wait(const MessageRequest& request, int64_t bytes);
  /// Moves all posted requests along once, for a request that may take any time. Throws Aborted as `wait` does.
  bool is_done(const MessageRequest& request);
  /// Drops every request for good, so that their memory may be freed.
  void abandon();
  /// Abandons the job because a rank is gone. Every present and future wait then throws a RunError that names the
  /// first rank that was lost, and gives the `reason`. Any thread may call it, but not from within the transport.
  void lose(int rank, std::string_view reason);
  /// Throws that RunError if a rank has been lost. It is for waits on another transport.
  void require_every_rank();

  /// Sends or receives one request. Here and below, `activity` is for the message about a stall.
  void pass(MessageRequest request, std::string_view activity);
  /// `all` is one equal piece for each rank. Fills in the other ranks' pieces.
  void all_gather(std::span<std::byte> all, std::string_view activity);
  std::vector<std::string> all_gather(const std::string& own, std::string_view activity);
  /// Throws InputError on every rank, naming `what` and two that differ, unless all give the same `value`.
  void require_same(std::string_view what, const std::string& value);

  /// Ends this rank's part in good order, as every rank must.
  virtual void leave() {}
  /// Ends all ranks at once with an exit status. A job of one has nothing to do.
  virtual void kill(int /*status*/) {}

 protected:
  /// The transport; only one thread is in these at a time. `advance` updates the requests' `done` without blocking.
  virtual void start(MessageRequest& request);
  virtual void advance() {}
  /// Counts the times that the transport has had news, if it can tell. Any thread may call this and the next.
  virtual int64_t news() const { return 0; }
  /// Rests between two calls of `advance`, in a wait that has been `idle` for so many seconds. It need not outlast the
  /// `news` that there was before the first.
  virtual void rest(int64_t news, double idle);

 private:
  /// The first message of a collective call. Its size is fixed, so ranks that make different calls can still read it.
  struct Envelope {
    std::array<char, 120> activity{};
    size_t bytes = 0;
    /// The rank's piece, if that fits.
    std::array<std::byte, 256> piece{};
  };

  /// The caller holds the lock.
  void require_running() const;
  void pass_all(std::span<MessageRequest> requests, std::string_view activity);
  void exchange_pieces(std::span<std::byte> all, std::string_view activity);
  /// Fills `envelopes_`, and returns the size of the largest piece.
  size_t exchange_envelopes(std::span<const std::byte> own, std::string_view activity);
  /// Follows `exchange_envelopes`, and fills in the other ranks' pieces of `all`.
  void finish_gathering(std::span<std::byte> all, std::string_view activity);

  int rank_ = 0;
  std::vector<Member> members_ = {Member()};
  std::atomic<double> timeout_seconds_ = 300;
  std::mutex mutex_;
  bool abandoned_ = false;
  /// The message about the first rank that was lost.
  std::string loss_;
  std::atomic<bool> stalled_ = false;
  std::vector<MessageRequest> all_gather_requests_;
  std::vector<Envelope> envelopes_;
};

}  // namespace soybean
