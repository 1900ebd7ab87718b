#pragma once

#include <array>
#include <cstdint>
#include <set>
#include <span>
#include <stdexcept>
#include <vector>

#include "engine/comm/job.h"
#include "engine/device/device.h"
#include "engine/program/collective.h"

namespace soybean {

struct Message {
  int peer = 0;
  ElementPointer data;
  int64_t count = 0;

  int64_t bytes() const { return count * element_bytes(data.type); }
};

/// Who talks to whom, in all workers' programs.
struct Connections {
  /// The groups of all collectives, and those of them that make an all-to-all.
  std::set<std::vector<int>> groups;
  std::set<std::vector<int>> all_to_alls;
  /// The sender and the receiver of each message.
  std::set<std::pair<int, int>> messages;
};

/// One worker's connection to the others. Its calls come from tasks on the transfer lane, and all workers make
/// theirs in one global order. Once the stream has passed a call, its buffers are free for other use.
class Communicator {
 public:
  virtual ~Communicator() = default;

  /// `group` lists the members, this worker among them, in rising order.
  virtual void collective(CollectiveKind collective, std::span<const int> group, ConstElementPointer source,
                          ElementPointer target, int64_t count, Stream& stream) = 0;
  /// Sends and receives at once, at most one non-empty message to and from each peer.
  virtual void exchange(std::span<const Message> sends, std::span<const Message> receives, Stream& stream) = 0;

  /// Adds connections for more programs. Every worker calls it at once with the same ones, and with no step under way.
  virtual void extend(const Connections& /*connections*/) {}

  /// Calls `queue`, which gives the device a step. Any call in it may block once a transfer has stalled the device.
  virtual void supervise(FunctionRef<void()> queue) { queue(); }
  /// Blocks the worker's thread until `event`, which may lie behind transfers, is reached.
  virtual void await(Event& event) = 0;

  /// The payload that this worker's calls have moved so far. Each byte is counted by one worker.
  virtual int64_t bytes_moved() const = 0;

  /// Called before the device is drained for the last time. After a failure, it frees transfers that cannot finish.
  virtual void halt() noexcept {}
};

}  // namespace soybean
