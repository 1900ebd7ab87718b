#pragma once

#include <algorithm>
#include <vector>

#include "engine/comm/communicator.h"

namespace soybean {

/// A communicator whose collectives are made of direct messages between all members.
class MessageCommunicator : public Communicator {
 public:
  MessageCommunicator(int worker, Device& device)
      : worker_(worker), wide_sum_(device.allocate(kWideSumElements * kElementBytes)) {}

  void collective(CollectiveKind collective, std::span<const int> group, ConstElementPointer source,
                  ElementPointer target, int64_t count, Stream& stream) override {
    const int64_t place = std::find(group.begin(), group.end(), worker_) - group.begin();
    if (collective == CollectiveKind::AllReduce) {
      this->collective(CollectiveKind::ReduceScatter, group, source, target + place * count, count, stream);
      return this->collective(CollectiveKind::AllGather, group, target + place * count, target, count, stream);
    }
    const int64_t source_step = collective == CollectiveKind::AllGather ? 0 : count;
    const ElementPointer sent(const_cast<std::byte*>(source.bytes), source.type);
    sends_.clear();
    receives_.clear();
    for (int64_t i = 0; i < std::ssize(group); ++i) {
      if (i == place) continue;
      sends_.push_back({group[i], sent + i * source_step, count});
      if (collective != CollectiveKind::ReduceScatter) receives_.push_back({group[i], target + i * count, count});
    }
    const ConstElementPointer own = source + place * source_step;
    if (collective == CollectiveKind::ReduceScatter) return reduce_scatter(group, sends_, own, target, stream);
    if (own.bytes != (target + place * count).bytes) stream.apply(BoxOp::run(target + place * count, count, own));
    exchange(sends_, receives_, stream);
  }

 protected:
  /// Sends one piece to each other member, and sums theirs and `own` into `target`, in the group's order.
  virtual void reduce_scatter(std::span<const int> group, std::span<const Message> sends, ConstElementPointer own,
                              ElementPointer target, Stream& stream) = 0;

  /// Adds up at least two `partials` in order. The first may be `target`. A sum of bfloat16 is rounded only at its end.
  void add_up(std::span<const ConstElementPointer> partials, ElementPointer target, Range elements, Stream& stream) {
    const bool widens = target.type == ElementType::BFloat16 && partials.size() > 2;
    const int64_t most = widens ? kWideSumElements : elements.size();
    for (int64_t at = elements.begin; at < elements.end; at += most) {
      ConstElementPointer sum = partials[0] + at;
      for (size_t i = 1; i < partials.size(); ++i) {
        const ElementPointer next =
            widens && i + 1 < partials.size() ? ElementPointer(wide_sum_.get(), ElementType::Float32) : target + at;
        stream.apply(BoxOp::run(next, std::min(most, elements.end - at), sum, partials[i] + at));
        sum = next;
      }
    }
  }

  int worker() const { return worker_; }

 private:
  static constexpr int64_t kWideSumElements = int64_t{128} << 10U;

  int worker_;
  Memory wide_sum_;
  std::vector<Message> sends_;
  std::vector<Message> receives_;
};

}  // namespace soybean
