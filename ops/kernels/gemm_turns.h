#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <limits>
#include <thread>

namespace soybean {

/// Lets a thread that has finished its part of a product help with another's. A part is a series of blocks of B, each
/// to be multiplied with the same units of rows. Its owner takes those from the first, and its helper from the last.
class alignas(64) GemmTurns {
 public:
  void reset() {
    taken_.store(0, std::memory_order_relaxed);
    for (std::atomic<int64_t>& block : blocks_) block.store(kAway, std::memory_order_relaxed);
  }

  int64_t taken() const { return taken_; }

  /// Calls `run(block, unit, is_new_block)` for the units that this side gets. A unit's blocks run in order, whoever
  /// takes them, so the result is always the same.
  template <typename Run>
  void take(bool helps, int64_t blocks, int64_t units, const Run& run) {
    std::atomic<int64_t>& own = blocks_[helps ? 1 : 0];
    const std::atomic<int64_t>& other = blocks_[helps ? 0 : 1];
    own = 0;
    int64_t block = -1;
    int64_t done = 0;
    int64_t done_before = 0;
    for (int64_t turn = taken_++; turn < blocks * units; turn = taken_++, ++done) {
      if (turn / units != block) {
        done_before = turn / units == block + 1 ? done : 0;
        done = 0;
        own = block = turn / units;
      }
      // The other side had this unit in the block before, and may still be at it.
      while (done >= done_before && other < block) std::this_thread::yield();
      run(block, helps ? units - 1 - done : done, done == 0);
    }
    own = kAway;
  }

 private:
  static constexpr int64_t kAway = std::numeric_limits<int64_t>::max();

  std::atomic<int64_t> taken_ = 0;
  /// For each side, a block before which it has nothing left to do.
  std::array<std::atomic<int64_t>, 2> blocks_ = {kAway, kAway};
};

}  // namespace soybean
