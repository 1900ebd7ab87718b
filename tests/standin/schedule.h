#pragma once

// Streams, and the adversary that decides which of them runs next.

#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "tests/standin/machine.h"
#include "tests/standin/memory.h"

namespace soybean::standin {

/// The point after the first `position` pieces of a stream's work. The default one is always reached.
struct Mark {
  std::shared_ptr<Stream> stream;
  int64_t position = 0;

  bool reached() const;
};

/// What a piece of work waits for, besides its own stream.
struct Gate {
  std::vector<Mark> marks;
  int missing = 0;                    ///< NCCL operations whose partners have not all been called
  bool released = false;              ///< opened by force
  std::function<void()> on_deadlock;  ///< called once, if the gate turns out to wait for itself
};

struct Work {
  std::function<void()> run = nullptr;
  Uses uses = {};
  std::shared_ptr<Gate> gate = nullptr;
};

enum class Pace {
  Starved,  ///< runs only when the host cannot go on without it
  Erratic,  ///< also runs now and then
  Rushed,   ///< runs as soon as it can
};

struct Stream : Object {
  static constexpr const char* kName = "stream";

  int device = 0;
  std::deque<Work> queue;
  int64_t finished = 0;
  int nccl_holds = 0;  ///< NCCL calls that returned ncclInProgress and have not been polled to success
  bool destroyed = false;
  Pace pace = Pace::Starved;
  uint64_t precedence = 0;  ///< the highest goes first, among streams that have the same reason to run
};

/// The calls that one thread has made since cudaStreamBeginCapture, and then the graph that they make.
struct Capture : Object {
  static constexpr const char* kName = "graph";

  /// How many of each stream's captured calls something comes after.
  using Progress = std::map<const Stream*, size_t>;

  std::shared_ptr<Stream> origin;
  std::vector<std::function<void()>> calls;
  /// Of the streams that have joined.
  std::map<const Stream*, Progress> progress;
};

/// Makes `call`, which gives `stream` work, now; or during a capture, at each launch of the graph.
void now_or_in_graph(const std::shared_ptr<Stream>& stream, std::function<void()> call);

std::shared_ptr<Stream> make_stream(int device);
/// Looks up a stream that is about to get work or an event.
std::shared_ptr<Stream> open_stream(cudaStream_t handle);

/// Returns the mark after `work`.
Mark enqueue(const std::shared_ptr<Stream>& stream, Work work);
Mark end_of(const std::shared_ptr<Stream>& stream);

/// Runs work towards `goal`, sometimes stopping short, and tells whether it has been reached.
bool poll(const Mark& goal);
/// Runs work until `goal` is reached. Gives up the lock while it waits for other threads' NCCL calls.
void block_until(const Mark& goal);

}  // namespace soybean::standin
