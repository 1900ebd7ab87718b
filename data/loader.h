#pragma once

#include <array>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "data/batch.h"

namespace soybean {

/// Some consecutive batches of one pass over the data.
struct BatchSequence {
  const Dataset& data;
  /// The order of the samples; empty for the data's own.
  std::span<const int64_t> order;
  int64_t batch = 1;
  Range batches;
  std::optional<Random> augmentation = {};
  /// Whether resized images are rounded to 8-bit levels, and given as levels.
  bool as_levels = false;

  /// Only the last batch of finite data is short.
  int64_t samples_in(int64_t index) const { return std::min(batch, data.size() - index * batch); }
};

/// The batches that a loader holds. Fresh pages cost as much as decoding does, so one pass leaves them to the next.
using LoaderMemory = std::array<std::vector<float>, 3>;

/// Gives the batches of a sequence in turn. Where the data needs it, its threads prepare samples up to two batches
/// ahead.
class Loader final : private BatchSource {
 public:
  /// `share(samples)` is the box of a batch of that size that this rank's workers read; only its samples are loaded.
  /// The sequence's data and order, and `memory`, must outlive the loader.
  Loader(const BatchSequence& sequence, const std::function<Box(int64_t)>& share, int threads, LoaderMemory& memory);
  Loader(const Loader&) = delete;
  Loader& operator=(const Loader&) = delete;
  ~Loader() override;

  /// Waits for the next batch, which lasts until the next call. Throws what reading it threw.
  const BatchSource& next();
  /// Waits for the batch that `next` would give, which must be in the sequence. Returns what reading it threw, or null.
  std::exception_ptr look_ahead();

 private:
  struct Slot {
    std::vector<float>& values;
    /// The samples to load, each of them whole.
    Box box = {};
    int64_t missing = 0;
    std::exception_ptr error = {};
  };

  const PixelScale* pixel_scale() const override { return scale_ ? &*scale_ : nullptr; }
  void read_samples(const Box& box, ElementPointer tile) const override;
  const Batch& batch() const override { return *batch_; }
  Slot& slot_of(int64_t index) { return slots_[index % std::ssize(slots_)]; }
  ElementPointer values_of(const Slot& slot) const {
    return {reinterpret_cast<std::byte*>(slot.values.data()), scale_ ? ElementType::UInt8 : ElementType::Float32};
  }
  void open_slot(int64_t index);
  void serve();
  void stop();

  BatchSequence sequence_;
  std::optional<PixelScale> scale_;
  /// This rank's box of a full batch, and of the last batch.
  Box full_share_;
  Box last_share_;
  std::optional<Batch> batch_;
  std::vector<Slot> slots_;
  /// The batch that is being fed, and one past the last batch that has a slot.
  int64_t current_;
  int64_t opened_;
  /// The batch, and the sample of its slot, that the next free thread takes.
  int64_t claimed_;
  int64_t claimed_sample_ = 0;
  bool stopping_ = false;
  std::mutex mutex_;
  std::condition_variable work_;
  std::condition_variable ready_;
  std::vector<std::thread> threads_;
};

}  // namespace soybean
