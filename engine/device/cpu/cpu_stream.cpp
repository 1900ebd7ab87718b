#include "engine/device/cpu/cpu_stream.h"

#include <Eigen/Core>
#include <cstring>

#include "engine/core/parallel.h"
#include "engine/device/cpu/cpu_device.h"

namespace soybean {
namespace {

void apply_to_run(const BoxOp& op, int64_t row, Range part) {
  float* target = op.target + op.row_start(row, op.target_steps) + part.begin;
  if (op.first == nullptr) {
    std::fill_n(target, part.size(), op.fill);
    return;
  }
  const float* first = op.first + op.row_start(row, op.first_steps) + part.begin;
  if (op.second == nullptr) {
    std::memcpy(target, first, part.size() * kElementBytes);
    return;
  }
  const float* second = op.second + op.row_start(row, op.second_steps) + part.begin;
  if (op.reduction == Reduction::Sum) {
    Eigen::ArrayXf::Map(target, part.size()) =
        Eigen::ArrayXf::Map(first, part.size()) + Eigen::ArrayXf::Map(second, part.size());
  } else {
    std::transform(first, first + part.size(), second, target, log_add_exp);
  }
}

}  // namespace

void InlineStream::wait(Event& event) {
  const auto& point = static_cast<CpuEvent&>(event);
  if (point.stream != nullptr) point.stream->await(point.tasks);
}

void InlineStream::apply(const BoxOp& op) {
  if (op.row_count() == 1) return parallel_for(op.length, 1, [&](Range part) { apply_to_run(op, 0, part); });
  parallel_for(op.row_count(), op.length, [&](Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) apply_to_run(op, row, {0, op.length});
  });
}

void InlineStream::copy(void* target, const void* source, int64_t bytes) {
  if (bytes > 0) std::memcpy(target, source, bytes);
}

BackgroundStream::BackgroundStream(int threads) : thread_([this, threads] { serve(threads); }) {}

BackgroundStream::~BackgroundStream() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  work_.notify_one();
  thread_.join();
}

void BackgroundStream::submit(Task& task) {
  // Only this thread writes submitted_, so it may read it without the lock.
  const auto capacity = static_cast<int64_t>(ring_.size());
  if (submitted_ >= capacity) await(submitted_ - capacity + 1);
  {
    const std::lock_guard lock(mutex_);
    ring_[submitted_++ % capacity] = &task;
  }
  work_.notify_one();
}

CpuEvent BackgroundStream::mark() {
  CpuEvent event;
  event.stream = this;
  event.tasks = submitted_;
  return event;
}

void BackgroundStream::await(int64_t tasks) {
  std::unique_lock lock(mutex_);
  awaited_ = tasks;
  progress_.wait(lock, [&] { return finished_ >= tasks; });
  if (error_) std::rethrow_exception(error_);
}

void BackgroundStream::serve(int threads) {
  prepare_cpu_thread(threads);
  std::unique_lock lock(mutex_);
  while (true) {
    work_.wait(lock, [&] { return closing_ || finished_ < submitted_; });
    if (finished_ == submitted_) return;
    Task* task = ring_[finished_ % ring_.size()];
    std::exception_ptr error = error_;
    lock.unlock();
    try {
      if (!error) task->run(*this);
    } catch (...) {
      error = std::current_exception();
    }
    lock.lock();
    error_ = std::move(error);
    if (++finished_ == awaited_) progress_.notify_one();
  }
}

}  // namespace soybean
