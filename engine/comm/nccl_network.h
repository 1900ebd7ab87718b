#pragma once

#include <memory>
#include <string>
#include <vector>

#include "engine/comm/communicator.h"

namespace soybean {

/// Connects workers that each have a GPU to themselves, through NCCL.
class NcclNetwork {
 public:
  /// A wait of over `timeout_seconds` throws RunError, naming the transfer and its peers.
  /// `workers` counts the workers of all ranks. Every rank makes its network at the same time. The job must
  /// outlive the network and its communicators.
  NcclNetwork(int workers, double timeout_seconds, Job& job);

  /// Every worker's thread must call it at once, with its GPU current and the same `connections`. When it returns, NCCL
  /// has all the memory that it will take. Nothing may allocate GPU memory while a step is under way, since that can
  /// wait for a peer that waits for us.
  std::unique_ptr<Communicator> connect(int worker, Device& device, const Connections& connections);
  /// Makes every present and future wait throw Aborted. Any thread may call it.
  void abort();

  /// NCCL's unique id, by which all ranks' workers find each other.
  std::string id() const;

  struct Shared;

 private:
  std::shared_ptr<Shared> shared_;
};

}  // namespace soybean
