#pragma once

// How NCCL calls find their partners. Collectives and splits pair up by their order on a communicator, and sends and
// receives by their order between two ranks.

#include <nccl.h>

#include <optional>

#include "engine/core/element_type.h"
#include "tests/standin/schedule.h"

namespace soybean::standin {

enum class Kind { AllReduce, ReduceScatter, AllGather, AllToAll, Send, Receive, Split };

const char* name_of(Kind kind);

struct Clique;

/// One rank's part in an operation.
struct Part {
  Kind kind = Kind::Split;
  int rank = 0;
  int peer = 0;
  size_t count = 0;
  ElementType type = {};

  // On the stream, a part first arrives, which reads its source, and then waits at its gate to write its target.
  Mark arrival;
  std::shared_ptr<Gate> gate;
  std::vector<std::byte> data;
  bool abandoned = false;  ///< aborted before it arrived

  // Only for a split.
  int color = 0;
  int key = 0;
  std::shared_ptr<Clique> child;
  int child_rank = 0;
};

/// The parts of one operation: by rank, or a send and its receive.
struct Meeting {
  std::vector<std::optional<Part>> parts;
  bool matched = false;  ///< everyone has called, and they agree
};

struct Seat {
  std::shared_ptr<Meeting> meeting;
  int index = 0;

  Part& part() const { return *meeting->parts[index]; }
};

/// What the ranks of one communicator share.
struct Clique {
  struct Member {
    std::optional<int> device;  ///< empty until the rank has joined
    bool leaving = false;       ///< finalized, destroyed or aborted
  };

  /// The operations that wait for partners, oldest first.
  using Line = std::deque<std::shared_ptr<Meeting>>;

  std::vector<Member> members;
  Line collectives;
  std::map<std::pair<int, int>, Line> messages;  ///< by sender and receiver
  ncclResult_t error = ncclSuccess;

  int size() const { return static_cast<int>(members.size()); }
  /// Seats `part` in its operation. The last to come tells every gate which arrivals to wait for.
  Seat join(Part part);
  /// Gives every rank an asynchronous error. Only the first one is a violation.
  void fail(const std::string& reason);
};

/// Frees a part's stream. Partners that still needed its data stay stuck.
void abandon(const Seat& seat);

/// What ncclGetLastError returns.
std::string& last_nccl_error();

}  // namespace soybean::standin
