#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "engine/comm/job.h"

namespace soybean {

/// A job over a transport whose waits block, such as Gloo. Threads of its own make those calls, so the threads that
/// post and wait never do. A message travels in chunks, through the job's own buffers: the transport works in the
/// background, and could otherwise write to memory that an abandoned request has freed.
class RelayedJob final : public Job {
 public:
  /// The chunks of one route pair up in order with those of the opposite route on the other rank.
  struct Route {
    MessageRequest::Way way = MessageRequest::Way::Out;
    int rank = 0;
    int tag = 0;

    auto operator<=>(const Route&) const = default;
  };
  /// Starts to send or receive these chunks, which may be none, and then blocks until the route's oldest chunk has
  /// passed. One thread at a time calls it for a route. If it throws, the rank is lost, for the reason that it gives.
  using Carry = std::function<void(const Route&, std::span<const std::span<std::byte>>)>;

  static constexpr int64_t kChunkBytes = int64_t{1} << 20U;
  /// Enough chunks on a route to cover the handshake that starts each.
  static constexpr int64_t kChunksInFlight = 8;

  RelayedJob(int rank, std::vector<Member> members, Carry carry);
  RelayedJob(const RelayedJob&) = delete;
  RelayedJob& operator=(const RelayedJob&) = delete;
  ~RelayedJob() override;

  /// A worker's message that goes out is done once it has been copied. This waits until all such have been sent, a
  /// transfer has failed, or the time is over.
  void flush(double seconds);
  /// Ends the job and its threads. The transport must have been closed, so that no call of it still blocks.
  void stop();

 private:
  using Buffer = std::unique_ptr<std::array<std::byte, kChunkBytes>>;

  /// A stretch of a request's bytes.
  struct Part {
    MessageRequest* request = nullptr;
    Range bytes;
  };
  struct Chunk {
    /// Its request may be gone, if that goes out.
    Part part;
    Buffer buffer;
  };
  /// The state of a route. The counts are of all chunks since the start.
  struct Lane {
    Route route;
    // Only `start` and `advance` touch these three.
    std::deque<Part> waiting;
    std::deque<Chunk> chunks;
    int64_t retired = 0;
    // `relay_mutex_` guards every change to the rest. One thread serves the lane while `passed` is below `handed`.
    std::vector<std::span<std::byte>> unstarted;
    int64_t handed = 0;
    std::atomic<int64_t> passed = 0;
  };

  void start(MessageRequest& request) override;
  void advance() override;
  int64_t news() const override { return passed_chunks_; }
  void rest(int64_t news, double idle) override;
  void retire_chunks(Lane& lane);
  void make_chunks(Lane& lane);
  void hand_over(Lane& lane, std::span<std::byte> chunk);
  void relay();

  Carry carry_;
  std::map<Route, Lane> lanes_;
  /// The lanes that have requests or chunks.
  std::vector<Lane*> busy_;
  std::vector<Buffer> spare_buffers_;

  /// Guards all that follows.
  std::mutex relay_mutex_;
  std::condition_variable has_work_;
  std::condition_variable has_passed_;
  std::atomic<int64_t> passed_chunks_ = 0;
  std::deque<Lane*> unserved_;
  /// There are as many as there have been lanes in use at once.
  std::vector<std::thread> threads_;
  size_t idle_threads_ = 0;
  int64_t unsent_chunks_ = 0;
  bool has_failed_ = false;
  bool is_stopping_ = false;
};

}  // namespace soybean
