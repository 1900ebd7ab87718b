#pragma once

#include <array>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>

#include "engine/device/device.h"

namespace soybean {

class BackgroundStream;

struct CpuEvent final : Event {
  /// Null where the work was done when the event was recorded.
  BackgroundStream* stream = nullptr;
  int64_t tasks = 0;
};

/// Runs each task at once, on the caller's thread.
class InlineStream : public Stream {
 public:
  void submit(Task& task) override { task.run(*this); }
  void record(Event& event) override { static_cast<CpuEvent&>(event).stream = nullptr; }
  void wait(Event& event) override;
  void apply(const BoxOp& op) override;
  void copy(void* target, const void* source, int64_t bytes) override;
};

/// Runs tasks in order on a thread of its own, which sleeps when there are none. After a task throws, the rest are
/// skipped and every wait throws the same error.
class BackgroundStream final : public InlineStream {
 public:
  /// `threads` is how many the tasks' loops may use.
  explicit BackgroundStream(int threads);
  BackgroundStream(const BackgroundStream&) = delete;
  BackgroundStream& operator=(const BackgroundStream&) = delete;
  ~BackgroundStream() override;

  void submit(Task& task) override;
  void record(Event& event) override { static_cast<CpuEvent&>(event) = mark(); }
  /// Its own events are in order already, and an inline stream's are in the past.
  void wait(Event& /*event*/) override {}

  CpuEvent mark();
  /// Blocks until the first `tasks` tasks have run.
  void await(int64_t tasks);

 private:
  void serve(int threads);

  std::mutex mutex_;
  std::condition_variable work_;
  std::condition_variable progress_;
  std::array<Task*, 1024> ring_{};
  int64_t submitted_ = 0;
  int64_t finished_ = 0;
  /// The count that the owner is waiting for, so that it is woken once.
  int64_t awaited_ = 0;
  bool closing_ = false;
  std::exception_ptr error_;
  std::thread thread_;
};

}  // namespace soybean
