#include "engine/runtime/thread_pool.h"

#include <chrono>

#include "engine/core/error.h"
#include "engine/core/log.h"

namespace soybean {
namespace {

constexpr std::chrono::minutes kGraceAfterFailure(2);

}  // namespace

ThreadPool::ThreadPool(Range workers, std::function<void()> on_failure) : on_failure_(std::move(on_failure)) {
  try {
    for (auto worker = static_cast<int>(workers.begin); worker < workers.end; ++worker) {
      threads_.emplace_back([this, worker] { serve(worker); });
    }
  } catch (const std::system_error& error) {
    join_all();
    throw RunError("cannot start {} threads: {}", workers.size(), error.what());
  }
}

ThreadPool::~ThreadPool() { join_all(); }

void ThreadPool::join_all() {
  {
    const std::lock_guard lock(mutex_);
    task_ = nullptr;
    ++tasks_;
  }
  started_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void ThreadPool::run(FunctionRef<void(int)> task) {
  std::unique_lock lock(mutex_);
  task_ = &task;
  ++tasks_;
  busy_ = threads_.size();
  started_.notify_all();
  finished_.wait(lock, [&] { return busy_ == 0 || !cause_.empty(); });
  if (!finished_.wait_for(lock, kGraceAfterFailure, [&] { return busy_ == 0; })) {
    // A thread stuck inside a driver can be neither woken nor left behind with the task's memory.
    report_hang(cause_ + " The workers did not stop.");
    finished_.wait(lock, [&] { return busy_ == 0; });
  }
  if (!failure_) return;
  try {
    std::rethrow_exception(std::exchange(failure_, nullptr));
  } catch (const InputError&) {
    throw;
  } catch (const std::exception&) {
    throw RunError("{}", cause_);
  }
}

void ThreadPool::serve(int worker) {
  std::unique_lock lock(mutex_);
  for (int64_t done = 0;; ++done) {
    started_.wait(lock, [&] { return tasks_ > done; });
    if (task_ == nullptr) return;
    lock.unlock();
    try {
      (*task_)(worker);
    } catch (const std::exception& error) {
      // The cause is stored before the others are woken, so it is never hidden by their Aborted.
      lock.lock();
      if (!failure_) {
        failure_ = std::current_exception();
        cause_ = fmt::format("worker {}: {}", worker, error.what());
      }
      lock.unlock();
      finished_.notify_one();
      on_failure_();
    }
    lock.lock();
    if (--busy_ == 0) finished_.notify_one();
  }
}

}  // namespace soybean
