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

/// One lasting thread per worker, all doing the same job at the bidding of one caller.
class Crew {
 public:
  /// `on_failure` runs on the thread whose job threw, and must wake any that wait for it.
  Crew(Range workers, std::function<void()> on_failure);
  Crew(const Crew&) = delete;
  Crew& operator=(const Crew&) = delete;
  ~Crew();

  /// Runs `job(worker)` on every worker's thread and waits for all. Throws the first failure, naming its worker.
  /// Once a job has failed, one that takes over two minutes prints that failure and ends the process.
  void run(FunctionRef<void(int)> job);

 private:
  void serve(int worker);
  void disband();

  std::function<void()> on_failure_;
  std::mutex mutex_;
  std::condition_variable started_;
  std::condition_variable finished_;
  /// Null tells the threads to end.
  const FunctionRef<void(int)>* job_ = nullptr;
  int64_t jobs_ = 0;
  size_t busy_ = 0;
  std::exception_ptr failure_;
  /// The message of the latest failure. It outlasts its job, since cleaning up after it can hang too.
  std::string cause_;
  std::vector<std::thread> threads_;
};

}  // namespace soybean
