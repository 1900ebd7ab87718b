#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "engine/core/box.h"
#include "engine/core/function_ref.h"

namespace soybean {

/// One lasting thread per worker, all doing the same task at the bidding of one caller.
class ThreadPool {
 public:
  /// `on_failure` runs on the thread whose task threw, and must wake any that wait for it.
  ThreadPool(Range workers, std::function<void()> on_failure);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  /// Runs `task(worker)` on every worker's thread and waits for all. Throws the first failure, naming its worker.
  /// Once a task has failed, one that takes over two minutes is reported as a hang (engine/core/log.h).
  void run(FunctionRef<void(int)> task);

 private:
  void serve(int worker);
  void join_all();

  std::function<void()> on_failure_;
  std::mutex mutex_;
  std::condition_variable started_;
  std::condition_variable finished_;
  /// Null tells the threads to end.
  const FunctionRef<void(int)>* task_ = nullptr;
  int64_t tasks_ = 0;
  size_t busy_ = 0;
  std::exception_ptr failure_;
  /// The message of the latest failure. It outlasts its task, since cleaning up after it can hang too.
  std::string cause_;
  std::vector<std::thread> threads_;
};

}  // namespace soybean
