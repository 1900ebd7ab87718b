#pragma once

#include <memory>
#include <string>
#include <vector>

#include "engine/comm/communicator.h"

namespace soybean {

/// Left free on each GPU for NCCL's buffers, which it allocates after the arena.
inline constexpr int64_t kNcclReserveBytes = int64_t{1536} << 20U;

/// Connects workers that each have a GPU to themselves, through NCCL.
class NcclNetwork {
 public:
  /// A wait of over `timeout_seconds` throws RunError, naming the transfer and its peers.
  /// `workers` counts those of all ranks, which all make one at once.
  NcclNetwork(int workers, double timeout_seconds, Job& job);

  /// Every worker's thread must call it at once, with its GPU current and the same `groups`: those of all
  /// collectives. Nothing may allocate GPU memory afterwards, since that can wait for a peer that waits for us.
  std::unique_ptr<Communicator> connect(int worker, Device& device, const std::vector<std::vector<int>>& groups);

  /// Makes every present and future wait throw Aborted. Any thread may call it.
  void abort();

  /// What all ranks' workers find each other by.
  std::string id() const;
  /// As in "2.28.9".
  static std::string version();

  struct Shared;

 private:
  std::shared_ptr<Shared> shared_;
};

}  // namespace soybean
