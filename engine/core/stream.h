#pragma once

#include <string>

#include <span>
#include "engine/core/box_op.h"

namespace soybean {

class Stream;

/// A device's streams. Work in one runs in order; only events order work across them.
enum class Lane { Compute, Transfer, Input };

/// A point in a stream.
class Event {
 public:
  virtual ~Event() = default;
};

/// Work for a stream. It must stay alive until the stream has passed it.
class Task {
 public:
  virtual ~Task() = default;
  virtual void run(Stream& stream) = 0;
  /// The task's name in profilers.
  virtual const std::string& label() const = 0;
};

class Stream {
 public:
  virtual ~Stream() = default;

  /// Runs `task` after all earlier work of this stream: now, on another thread, or by letting it queue GPU work.
  virtual void submit(Task& task) = 0;
  /// Makes `event` stand for the work submitted so far.
  virtual void record(Event& event) = 0;
  /// Later work waits for what `event` stands for now.
  virtual void wait(Event& event) = 0;

  /// Runs a BoxOp. A task calls this while it runs.
  virtual void apply(const BoxOp& op) = 0;
  /// As `apply`, for ops that each copy one run, and do not depend on each other.
  virtual void copy_runs(std::span<const BoxOp> copies) {
    for (const BoxOp& op : copies) apply(op);
  }
  /// Copies between this device's memory and the host's, either way. On the transfer lane, only from a task.
  virtual void copy(void* target, const void* source, int64_t bytes) = 0;
};

}  // namespace soybean
