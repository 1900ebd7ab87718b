#include "engine/device/cpu/cpu_stream.h"

#include <Eigen/Core>
#include <cstring>

#include "engine/core/parallel.h"
#include "engine/core/simd.h"
#include "engine/device/cpu/cpu_device.h"

namespace soybean {
namespace {

/// Applies a sum or a copy in which some tile is bfloat16 to part of a row.
void apply_to_mixed_run(const BoxOp& op, int64_t row, Range part) {
  with_weight_type(op.target.type, [&]<typename Target>(Target) {
    with_weight_type(op.first.type, [&]<typename First>(First) {
      with_floating_type(op.second.type, [&]<typename Second>(Second) {
        Target* target = op.target.as<Target>() + op.row_start(row, op.target_steps);
        const First* first = op.first.as<First>() + op.row_start(row, op.first_steps);
        if (op.second.bytes == nullptr)
          return with_best_instructions(
              [=] { vectorised(part, [=](int64_t i) { target[i] = Target(static_cast<float>(first[i])); }); });
        const Second* second = op.second.as<Second>() + op.row_start(row, op.second_steps);
        with_best_instructions([=] {
          vectorised(part, [=](int64_t i) {
            target[i] = Target(static_cast<float>(first[i]) + static_cast<float>(second[i]));
          });
        });
      });
    });
  });
}

template <typename T>
void apply_to_run(const BoxOp& op, int64_t row, Range part) {
  const bool is_sum = op.second.bytes != nullptr && op.reduction == Reduction::Sum;
  if ((op.first.bytes != nullptr && op.first.type != op.target.type) ||
      (is_sum && (op.second.type == ElementType::BFloat16 || op.target.type == ElementType::BFloat16))) {
    return apply_to_mixed_run(op, row, part);
  }
  T* target = op.target.as<T>() + op.row_start(row, op.target_steps) + part.begin;
  if (op.first.bytes == nullptr) {
    std::fill_n(target, part.size(), T(op.fill));
    return;
  }
  const T* first = op.first.as<T>() + op.row_start(row, op.first_steps) + part.begin;
  if (op.second.bytes == nullptr) {
    std::memcpy(target, first, part.size() * sizeof(T));
    return;
  }
  const T* second = op.second.as<T>() + op.row_start(row, op.second_steps) + part.begin;
  if constexpr (std::is_same_v<T, float>) {
    if (op.reduction == Reduction::Sum) {
      Eigen::ArrayXf::Map(target, part.size()) =
          Eigen::ArrayXf::Map(first, part.size()) + Eigen::ArrayXf::Map(second, part.size());
      return;
    }
  }
  std::transform(first, first + part.size(), second, target,
                 [&](T a, T b) { return combine_partials(a, b, op.reduction); });
}

/// A copy between storage orders has rows of one element, so it takes a whole level of them at a time.
template <typename T>
void copy_scattered(const BoxOp& op) {
  const int64_t count = op.rows[0];
  parallel_for(op.row_count() / count, count, [&](Range lines) {
    for (int64_t line = lines.begin; line < lines.end; ++line) {
      T* target = op.target.as<T>() + op.row_start(line * count, op.target_steps);
      const T* first = op.first.as<T>() + op.row_start(line * count, op.first_steps);
      for (int64_t i = 0; i < count; ++i) target[i * op.target_steps[0]] = first[i * op.first_steps[0]];
    }
  });
}

/// Rows as short as a concatenation's cost less to copy than to find one by one.
void copy_rows(const BoxOp& op, Range rows) {
  const int64_t size = element_bytes(op.target.type);
  const int64_t bytes = op.length * size;
  for (int64_t row = rows.begin; row < rows.end;) {
    const int64_t count = std::min(op.rows[0] - row % op.rows[0], rows.end - row);
    std::byte* target = op.target.bytes + op.row_start(row, op.target_steps) * size;
    const std::byte* first = op.first.bytes + op.row_start(row, op.first_steps) * size;
    const int64_t target_step = op.target_steps[0] * size;
    const int64_t first_step = op.first_steps[0] * size;
    for (int64_t i = 0; i < count; ++i, target += target_step, first += first_step) {
      // The processor does not foresee rows that lie far apart.
      for (int64_t at = 0; at < std::min<int64_t>(bytes, 512) && i + 8 < count; at += 64) {
        __builtin_prefetch(first + 8 * first_step + at);
        __builtin_prefetch(target + 8 * target_step + at, 1);
      }
      std::memcpy(target, first, bytes);
    }
    row += count;
  }
}

}  // namespace

void InlineStream::wait(Event& event) {
  const auto& point = static_cast<CpuEvent&>(event);
  if (point.stream != nullptr) point.stream->await(point.tasks);
}

void InlineStream::apply(const BoxOp& op) {
  with_element_type(op.target.type, [&]<typename T>(T) {
    if (op.row_count() == 1) return parallel_for(op.length, 1, [&](Range part) { apply_to_run<T>(op, 0, part); });
    const bool is_copy = op.first.bytes != nullptr && op.second.bytes == nullptr && op.first.type == op.target.type;
    if (is_copy && op.length == 1) return copy_scattered<T>(op);
    parallel_for(op.row_count(), op.length, [&](Range rows) {
      if (is_copy) return copy_rows(op, rows);
      for (int64_t row = rows.begin; row < rows.end; ++row) apply_to_run<T>(op, row, {0, op.length});
    });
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
