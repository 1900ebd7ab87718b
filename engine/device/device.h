#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>

#include "engine/core/alignment.h"
#include "engine/core/stream.h"
#include "engine/graph/op.h"

namespace soybean {

/// The time at which a stream passes a point.
class Timestamp {
 public:
  virtual ~Timestamp() = default;
  /// For a task to call while it runs.
  virtual void set(Stream& stream) = 0;
  /// Both must be of one device, and passed.
  virtual double seconds_since(const Timestamp& earlier) const = 0;
};

using Memory = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

/// One worker's memory, streams and events. Only the worker's thread makes, calls and destroys it.
class Device {
 public:
  virtual ~Device() = default;

  /// Whether the host can use this device's pointers, and tasks have finished when they return.
  virtual bool is_host() const = 0;

  /// Filled with zeros.
  virtual Memory allocate(int64_t bytes) = 0;
  /// Host memory that streams can copy to and from without blocking.
  virtual Memory allocate_staging(int64_t bytes) = 0;

  virtual Stream& stream(Lane lane) = 0;
  virtual std::unique_ptr<Event> make_event() = 0;
  virtual std::unique_ptr<Timestamp> make_timestamp() = 0;
  /// Whether the work that `event` stands for is done. Throws if that work failed.
  virtual bool reached(Event& event) = 0;
  /// Blocks until every stream is idle. Throws if any work failed.
  virtual void synchronize() = 0;

  /// The op's kernel for this kind of device.
  virtual std::unique_ptr<Kernel> make_kernel(const Op& op, const Tile& tile) = 0;
};

}  // namespace soybean
