#include "engine/core/team.h"

#include <chrono>

#include <hwy/cache_control.h>

namespace soybean {

void Team::run(int size, FunctionRef<void(int)> body) {
  while (std::ssize(helpers_) + 1 < size) helpers_.emplace_back(static_cast<int>(helpers_.size()) + 1);
  for (int i = 0; i + 1 < size; ++i) helpers_[i].start(&body);
  [&]() noexcept { body(0); }();
  for (int i = 0; i + 1 < size; ++i) helpers_[i].await(false);
}

Team::Helper::Helper(int number)
    : thread_([this, number] {
        for (await(true); body_ != nullptr; await(true)) {
          (*body_)(number);
          set(false);
        }
      }) {}

Team::Helper::~Helper() {
  start(nullptr);
  thread_.join();
}

void Team::Helper::start(const FunctionRef<void(int)>* body) {
  body_ = body;
  set(true);
}

void Team::Helper::set(bool busy) {
  {
    const std::lock_guard lock(mutex_);
    busy_ = busy;
  }
  changed_.notify_all();
}

void Team::Helper::await(bool busy) {
  constexpr std::chrono::microseconds kSpin(200);
  const auto end = std::chrono::steady_clock::now() + kSpin;
  while (std::chrono::steady_clock::now() < end) {
    if (busy_ == busy) return;
    hwy::Pause();
  }
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return busy_ == busy; });
}

}  // namespace soybean
