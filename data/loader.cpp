#include "data/loader.h"

#include "engine/core/parallel.h"
#include "engine/core/simd.h"

namespace soybean {

namespace {

/// Gives each value of a channels-last image its nearest level.
void round_to_levels(const std::vector<float>& values, const Box& image, const PixelScale& scale, uint8_t* levels) {
  const int64_t length = image.size(3) * image.size(1);
  thread_local std::vector<float> factors;
  factors.resize(2 * length);
  for (int64_t i = 0; i < length; ++i) {
    factors[i] = 1 / scale.gain[i % image.size(1)];
    factors[length + i] = 0.5F - scale.bias[i % image.size(1)] * factors[i];
  }
  with_best_instructions([&, factor = factors.data()] {
    for (int64_t row = 0; row < image.size(2); ++row) {
      vectorised({0, length}, [=, from = &values[row * length], to = levels + row * length](int64_t i) {
        to[i] = static_cast<uint8_t>(std::clamp(static_cast<int>(from[i] * factor[i] + factor[length + i]), 0, 255));
      });
    }
  });
}

}  // namespace

Loader::Loader(const BatchSequence& sequence, const std::function<Box(int64_t)>& share, int threads,
               LoaderMemory& memory)
    : sequence_(sequence),
      current_(sequence.batches.begin - 1),
      opened_(sequence.batches.begin),
      claimed_(sequence.batches.begin) {
  if (!sequence.data.needs_loader() || sequence.batches.empty()) return;
  if (sequence.as_levels) scale_ = sequence.data.pixel_scale();
  full_share_ = share(sequence.samples_in(sequence.batches.begin));
  last_share_ = share(sequence.samples_in(sequence.batches.end - 1));
  for (std::vector<float>& values : memory) slots_.push_back({values});
  try {
    while (std::ssize(threads_) < threads) threads_.emplace_back([this] { serve(); });
  } catch (...) {
    stop();
    throw;
  }
}

Loader::~Loader() { stop(); }

void Loader::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  work_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void Loader::open_slot(int64_t index) {
  Slot& slot = slot_of(index);
  slot.box = index + 1 == sequence_.batches.end ? last_share_ : full_share_;
  slot.values.resize(std::max<size_t>(slot.values.size(), divide_up(slot.box.volume(), scale_ ? kElementBytes : 1)));
  slot.missing = slot.box.size(0);
}

const BatchSource& Loader::next() {
  std::unique_lock lock(mutex_);
  ++current_;
  batch_.emplace(sequence_.data, sequence_.order, current_ * sequence_.batch, sequence_.augmentation);
  if (slots_.empty()) return *batch_;
  for (; opened_ < std::min(current_ + std::ssize(slots_), sequence_.batches.end); ++opened_) open_slot(opened_);
  work_.notify_all();
  const Slot& slot = slot_of(current_);
  ready_.wait(lock, [&] { return slot.missing == 0; });
  if (slot.error) std::rethrow_exception(slot.error);
  return *this;
}

std::exception_ptr Loader::look_ahead() {
  if (slots_.empty()) return nullptr;
  std::unique_lock lock(mutex_);
  const Slot& slot = slot_of(current_ + 1);
  ready_.wait(lock, [&] { return slot.missing == 0; });
  return slot.error;
}

void Loader::serve() {
  std::vector<float> unrounded;
  std::unique_lock lock(mutex_);
  while (true) {
    work_.wait(lock, [&] { return stopping_ || claimed_ < opened_; });
    if (stopping_) return;
    // A rank with no share of a batch does not wait for it, so its slot may serve a later batch by now.
    claimed_ = std::max(claimed_, current_);
    Slot& slot = slot_of(claimed_);
    if (claimed_sample_ == slot.box.size(0)) {
      ++claimed_;
      continue;
    }
    const int64_t i = claimed_sample_++;
    const Batch batch(sequence_.data, sequence_.order, claimed_ * sequence_.batch, sequence_.augmentation);
    if (claimed_sample_ == slot.box.size(0)) {
      ++claimed_;
      claimed_sample_ = 0;
    }
    lock.unlock();
    Box one = slot.box;
    one[0] = {0, 1};
    std::exception_ptr error;
    try {
      const ElementPointer sample = values_of(slot) + i * one.volume();
      unrounded.resize(scale_ ? one.volume() : 0);
      batch.read(slot.box[0].begin + i, one, scale_ ? unrounded.data() : sample.as<float>());
      if (scale_) round_to_levels(unrounded, one, *scale_, sample.as<uint8_t>());
    } catch (...) {
      error = std::current_exception();
    }
    lock.lock();
    if (!slot.error) slot.error = error;
    if (--slot.missing == 0) ready_.notify_one();
  }
}

void Loader::read_samples(const Box& box, ElementPointer tile) const {
  const Slot& slot = slots_[current_ % std::ssize(slots_)];
  const int64_t each = box.volume() / box.size(0);
  parallel_for(box.size(0), each, [&](Range part) {
    Box some = box;
    some[0] = {box[0].begin + part.begin, box[0].begin + part.end};
    copy_tile(slot.box, values_of(slot), some, tile + part.begin * each);
  });
}

}  // namespace soybean
