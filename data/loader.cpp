#include "data/loader.h"

#include "engine/core/parallel.h"

namespace soybean {

Loader::Loader(const BatchSequence& sequence, const std::function<Box(int64_t)>& share, int threads,
               LoaderMemory& memory)
    : sequence_(sequence),
      current_(sequence.batches.begin - 1),
      opened_(sequence.batches.begin),
      claimed_(sequence.batches.begin) {
  if (!sequence.data.needs_loader() || sequence.batches.empty()) return;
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
  slot.values.resize(std::max<size_t>(slot.values.size(), slot.box.volume()));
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
      batch.read(slot.box[0].begin + i, one, &slot.values[i * one.volume()]);
    } catch (...) {
      error = std::current_exception();
    }
    lock.lock();
    if (!slot.error) slot.error = error;
    if (--slot.missing == 0) ready_.notify_one();
  }
}

void Loader::read_samples(const Box& box, float* tile) const {
  const Slot& slot = slots_[current_ % std::ssize(slots_)];
  const int64_t each = box.volume() / box.size(0);
  parallel_for(box.size(0), each, [&](Range part) {
    Box some = box;
    some[0] = {box[0].begin + part.begin, box[0].begin + part.end};
    copy_tile(slot.box, slot.values.data(), some, tile + part.begin * each);
  });
}

}  // namespace soybean
