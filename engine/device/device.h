#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>

#include "engine/core/alignment.h"
#include "engine/core/function_ref.h"
#include "engine/core/pixel_scale.h"
#include "engine/core/stream.h"
#include "engine/graph/op.h"

namespace soybean {

/// The time at which a stream passes a point.
class Timestamp {
 public:
  virtual ~Timestamp() = default;
  /// Marks the stream's present point. A task calls this while it runs.
  virtual void set(Stream& stream) = 0;
  /// Both timestamps must be of one device, and their streams must have passed them.
  virtual double seconds_since(const Timestamp& earlier) const = 0;
};

/// Work that a device has noted down, to be started again with one call.
class Recording {
 public:
  virtual ~Recording() = default;
  /// Starts the work on the compute lane.
  virtual void replay() = 0;
};

using Memory = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

/// One worker's memory, streams and events. Only the worker's thread makes, calls and destroys it.
class Device {
 public:
  virtual ~Device() = default;

  /// Whether the host can use this device's pointers, and tasks have finished when they return.
  virtual bool is_host() const = 0;

  /// Device memory, filled with zeros.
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

/// What a GPU can do besides. Every Device that is not the host is one.
class Accelerator : public Device {
 public:
  enum class Way { In, Out };

  bool is_host() const final { return false; }

  /// Copies bytes in from, or out to, memory that another library has on any GPU, and waits for that.
  virtual void copy_with_gpu(int gpu, void* foreign, void* own, int64_t bytes, Way way) = 0;
  /// Notes down, and does not run, the work that `queue` gives the compute lane and any lane that branches from it and
  /// joins it again. Throws RunError if that work cannot be replayed.
  virtual std::unique_ptr<Recording> record(FunctionRef<void()> queue) = 0;
  /// Turns the 8-bit levels of a channels-last `box` of images into their values, on the input lane.
  virtual void expand_pixels(const std::byte* levels, const Box& box, const PixelScale& scale, float* values) = 0;
};

}  // namespace soybean
