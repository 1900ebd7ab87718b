#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>

#include "engine/core/function_ref.h"

namespace soybean {

/// A thread that notices when another is stuck in a call that has no deadline of its own.
class Watchdog {
 public:
  /// Several times a second, `is_overdue` is asked with the seconds that the guarded work has taken so far. The first
  /// time that it says so, `rescue` is called. Both run on the watchdog's thread.
  Watchdog(std::function<bool(double)> is_overdue, std::function<void()> rescue)
      : thread_([this, is_overdue = std::move(is_overdue), rescue = std::move(rescue)] {
          std::unique_lock lock(mutex_);
          while (!ending_.wait_for(lock, std::chrono::milliseconds(100), [&] { return ended_; })) {
            // Time is counted in short spells, so that a pause of the whole job counts for only one.
            if (!spells_ || !is_overdue(static_cast<double>(++*spells_) / 10)) continue;
            lock.unlock();
            return rescue();
          }
        }) {}

  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;

  ~Watchdog() {
    {
      const std::lock_guard lock(mutex_);
      ended_ = true;
    }
    ending_.notify_one();
    thread_.join();
  }

  /// Guards all that is done until it is destroyed.
  void guard_the_rest() { set(0); }

  /// Calls `work`, which may not guard anything itself.
  void guard(FunctionRef<void()> work) {
    set(0);
    try {
      work();
    } catch (...) {
      set(std::nullopt);
      throw;
    }
    set(std::nullopt);
  }

 private:
  void set(std::optional<int64_t> spells) {
    const std::lock_guard lock(mutex_);
    spells_ = spells;
  }

  std::mutex mutex_;
  std::condition_variable ending_;
  bool ended_ = false;
  /// Set while work is guarded.
  std::optional<int64_t> spells_;
  std::thread thread_;
};

}  // namespace soybean
