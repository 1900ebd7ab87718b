#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "engine/core/function_ref.h"

namespace soybean {

/// The threads that help one thread with its loops. A step has thousands of those, and waking a sleeping core takes as
/// long as a short one, so whoever waits spins for a moment first. OpenMP cannot be told that: libgomp stops spinning
/// once a process has more threads than cores, idle or not, and otherwise spins for long enough to starve a shared one.
class Team {
 public:
  /// Runs `body(i)` for each i below `size` at once, with 0 on the calling thread. Each i always gets the same thread.
  void run(int size, FunctionRef<void(int)> body);

 private:
  class Helper {
   public:
    explicit Helper(int number);
    Helper(const Helper&) = delete;
    Helper& operator=(const Helper&) = delete;
    ~Helper();

    /// With null, the thread ends.
    void start(const FunctionRef<void(int)>* body);
    void await(bool busy);

   private:
    void set(bool busy);

    alignas(64) std::atomic<bool> busy_ = false;
    const FunctionRef<void(int)>* body_ = nullptr;
    std::mutex mutex_;
    std::condition_variable changed_;
    std::thread thread_;
  };

  std::deque<Helper> helpers_;
};

}  // namespace soybean
