#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <vector>

#include "engine/comm/communicator.h"

namespace soybean {

/// Connects workers that can read each other's memory: CPU workers in one process, or workers sharing a GPU. A
/// sender posts a pointer, and the receiver copies or adds from it and says when it is done. Waiting workers sleep.
class LocalNetwork {
 public:
  explicit LocalNetwork(int workers);

  /// The network and the device must outlive the result.
  std::unique_ptr<Communicator> connect(int worker, Device& device);

  /// Makes every present and future wait throw Aborted. Any thread may call it.
  void abort();

 private:
  class Endpoint;

  /// What one worker has told another.
  struct Note {
    ConstElementPointer data;
    int64_t count = 0;
    bool posted = false;
    bool acknowledged = false;
    /// For a GPU, where in the writer's stream the data is ready, and where it has been read.
    Event* ready = nullptr;
    Event* done = nullptr;
  };

  struct Inbox {
    std::mutex mutex;
    std::condition_variable changed;
    std::vector<Note> from;
  };

  std::vector<Inbox> inboxes_;
  std::atomic<bool> aborted_ = false;
};

}  // namespace soybean
