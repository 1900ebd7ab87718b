#pragma once

#include "tests/standin/clique.h"

namespace soybean::standin {

/// One rank's communicator.
struct Communicator : Object {
  static constexpr const char* kName = "communicator";

  struct Transfer {
    Seat seat;
    Mark end;
  };

  std::shared_ptr<Clique> clique;
  int rank = 0;
  bool blocking = false;
  /// The graphs that hold its calls share this.
  std::shared_ptr<int> in_graphs = std::make_shared<int>();
  /// Set while a call is in progress. ncclCommGetAsyncError calls it, and drops it once it returns true.
  std::function<bool()> finish;
  std::vector<std::shared_ptr<Stream>> held;  ///< the streams on which that call is enqueuing

  int device() const { return *clique->members[rank].device; }
  /// The transfers that their streams have not passed, oldest first.
  std::deque<Transfer>& outstanding();

 private:
  std::deque<Transfer> transfers_;
};

/// Looks up a communicator that is not finalized and has no call in progress. It may have failed.
std::shared_ptr<Communicator> idle_communicator(ncclComm_t handle);

ncclResult_t nccl_code(const Rejection& rejection);

}  // namespace soybean::standin
