#include "engine/comm/relayed_job.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <utility>

namespace soybean {
namespace {

/// The job's own messages are not: their sender goes back to Python, and would keep the GIL from the relay.
bool is_done_once_copied(const RelayedJob::Route& route) {
  return route.way == MessageRequest::Way::Out && route.tag != 0;
}

}  // namespace

RelayedJob::RelayedJob(int rank, std::vector<Member> members, Carry carry)
    : Job(rank, std::move(members)), carry_(std::move(carry)) {}

RelayedJob::~RelayedJob() { stop(); }

void RelayedJob::flush(double seconds) {
  std::unique_lock lock(relay_mutex_);
  has_passed_.wait_for(lock, std::chrono::duration<double>(seconds),
                       [&] { return unsent_chunks_ == 0 || has_failed_; });
}

void RelayedJob::stop() {
  // No thread is started after this.
  abandon();
  {
    const std::lock_guard lock(relay_mutex_);
    is_stopping_ = true;
  }
  has_work_.notify_all();
  for (std::thread& thread : threads_) thread.join();
  threads_.clear();
}

void RelayedJob::start(MessageRequest& request) {
  const Route route = {request.way, request.rank, request.tag};
  const auto [place, is_new] = lanes_.try_emplace(route);
  Lane& lane = place->second;
  if (is_new) lane.route = route;
  if (std::ranges::find(busy_, &lane) == busy_.end()) busy_.push_back(&lane);
  lane.waiting.push_back({&request, {0, request.bytes}});
  retire_chunks(lane);
  make_chunks(lane);
}

void RelayedJob::advance() {
  for (Lane* lane : busy_) {
    retire_chunks(*lane);
    make_chunks(*lane);
  }
  std::erase_if(busy_, [](const Lane* lane) { return lane->chunks.empty(); });
}

void RelayedJob::rest(int64_t news, double /*idle*/) {
  // Nothing wakes it for a job that has been abandoned.
  constexpr std::chrono::milliseconds kLongestRest(20);
  std::unique_lock lock(relay_mutex_);
  has_passed_.wait_for(lock, kLongestRest, [&] { return passed_chunks_ != news; });
}

void RelayedJob::retire_chunks(Lane& lane) {
  for (const int64_t passed = lane.passed; lane.retired < passed; ++lane.retired) {
    auto& [part, buffer] = lane.chunks.front();
    if (lane.route.way == MessageRequest::Way::In)
      std::memcpy(static_cast<std::byte*>(part.request->data) + part.bytes.begin, buffer->data(), part.bytes.size());
    if (!is_done_once_copied(lane.route)) part.request->done = part.bytes.end;
    spare_buffers_.push_back(std::move(buffer));
    lane.chunks.pop_front();
  }
}

void RelayedJob::make_chunks(Lane& lane) {
  while (!lane.waiting.empty() && std::ssize(lane.chunks) < kChunksInFlight) {
    // A short message touches only the first pages of its buffer.
    if (spare_buffers_.empty()) spare_buffers_.push_back(std::make_unique_for_overwrite<Buffer::element_type>());
    Part& rest = lane.waiting.front();
    const Part part = {rest.request, {rest.bytes.begin, std::min(rest.bytes.begin + kChunkBytes, rest.bytes.end)}};
    rest.bytes.begin = part.bytes.end;
    if (rest.bytes.empty()) lane.waiting.pop_front();
    lane.chunks.push_back({part, std::move(spare_buffers_.back())});
    spare_buffers_.pop_back();
    const std::span<std::byte> chunk(lane.chunks.back().buffer->data(), part.bytes.size());
    if (lane.route.way == MessageRequest::Way::Out)
      std::memcpy(chunk.data(), static_cast<const std::byte*>(part.request->data) + part.bytes.begin, chunk.size());
    if (is_done_once_copied(lane.route)) part.request->done = part.bytes.end;
    hand_over(lane, chunk);
  }
}

void RelayedJob::hand_over(Lane& lane, std::span<std::byte> chunk) {
  const std::lock_guard lock(relay_mutex_);
  lane.unstarted.push_back(chunk);
  if (lane.route.way == MessageRequest::Way::Out) ++unsent_chunks_;
  if (lane.handed++ > lane.passed) return;
  unserved_.push_back(&lane);
  // A lane may not wait for a thread, since the lanes that have one may be waiting for it.
  if (unserved_.size() > idle_threads_) {
    threads_.emplace_back([this] { relay(); });
    ++idle_threads_;
  }
  has_work_.notify_one();
}

void RelayedJob::relay() {
  std::vector<std::span<std::byte>> chunks;
  std::unique_lock lock(relay_mutex_);
  for (;; ++idle_threads_) {
    has_work_.wait(lock, [&] { return is_stopping_ || !unserved_.empty(); });
    if (is_stopping_) return;
    --idle_threads_;
    Lane& lane = *unserved_.front();
    unserved_.pop_front();
    while (lane.passed < lane.handed) {
      chunks.clear();
      chunks.swap(lane.unstarted);
      lock.unlock();
      try {
        carry_(lane.route, chunks);
      } catch (const std::exception& error) {
        lose(lane.route.rank, error.what());
        lock.lock();
        has_failed_ = true;
        has_passed_.notify_all();
        return;
      }
      lock.lock();
      ++lane.passed;
      ++passed_chunks_;
      if (lane.route.way == MessageRequest::Way::Out) --unsent_chunks_;
      has_passed_.notify_all();
    }
  }
}

}  // namespace soybean
