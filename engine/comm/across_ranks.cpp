#include "engine/comm/across_ranks.h"

#include <algorithm>

#include "engine/comm/message_communicator.h"

namespace soybean {
namespace {

/// The room for partial sums, in a sum over more than two workers. Pages that are never touched cost nothing.
constexpr int64_t kStagingElements = int64_t{8} << 20U;
/// A sum is made in pieces of this size, as they arrive.
constexpr int64_t kSumElements = int64_t{512} << 10U;

class RankCommunicator final : public MessageCommunicator {
 public:
  RankCommunicator(Job& job, int each, int worker, Device& device, std::unique_ptr<Communicator> local)
      : MessageCommunicator(worker, device),
        job_(job),
        each_(each),
        first_local_(worker - worker % each),
        local_(std::move(local)),
        staging_(device.allocate(kStagingElements * kElementBytes)) {
    // Posted requests must not move.
    requests_.reserve(size_t{2} * each * job.size());
  }

  void collective(CollectiveKind collective, std::span<const int> group, ConstElementPointer source,
                  ElementPointer target, int64_t count, Stream& stream) override {
    if (is_local(group.front()) && is_local(group.back())) {
      local_group_.clear();
      for (const int member : group) local_group_.push_back(member - first_local_);
      return local_->collective(collective, local_group_, source, target, count, stream);
    }
    MessageCommunicator::collective(collective, group, source, target, count, stream);
  }

  void exchange(std::span<const Message> sends, std::span<const Message> receives, Stream& stream) override {
    requests_.clear();
    const auto sort = [&](std::span<const Message> messages, MessageRequest::Way way, std::vector<Message>& local) {
      local.clear();
      for (const Message& message : messages) {
        if (is_local(message.peer)) {
          local.push_back({message.peer - first_local_, message.data, message.count});
        } else {
          post(way, message);
        }
      }
    };
    sort(receives, MessageRequest::Way::In, local_receives_);
    sort(sends, MessageRequest::Way::Out, local_sends_);
    local_->exchange(local_sends_, local_receives_, stream);
    finish_requests();
  }

  void await(Event& event) override { local_->await(event); }
  int64_t bytes_moved() const override { return bytes_ + local_->bytes_moved(); }

 private:
  bool is_local(int worker) const { return worker >= first_local_ && worker < first_local_ + each_; }

  void post(MessageRequest::Way way, const Message& message) {
    const bool out = way == MessageRequest::Way::Out;
    const int tag = 1 + (out ? worker() : message.peer) % each_ * each_ + (out ? message.peer : worker()) % each_;
    job_.post(
        requests_.emplace_back(MessageRequest{way, message.peer / each_, tag, message.data.bytes, message.bytes()}));
    if (!out) bytes_ += message.bytes();
  }

  void finish_requests() {
    for (const MessageRequest& request : requests_) job_.wait(request, request.bytes);
  }

  // The first partial sum to come from a peer is one of the first two in the sum, so it lands in the target.
  void reduce_scatter(std::span<const int> group, std::span<const Message> sends, ConstElementPointer own,
                      ElementPointer target, Stream& stream) override {
    const int64_t count = sends.front().count;
    const int64_t peers = std::ssize(sends);
    const int64_t peers_before = std::find(group.begin(), group.end(), worker()) - group.begin();
    const int64_t stretch =
        peers == 1 ? count : kStagingElements * kElementBytes / element_bytes(target.type) / (peers - 1);
    for (int64_t first = 0; first < count; first += stretch) {
      const int64_t length = std::min(stretch, count - first);
      const auto landing = [&](int64_t i) {
        return i == 0 ? target + first : ElementPointer(staging_.get(), target.type) + (i - 1) * stretch;
      };
      requests_.clear();
      for (int64_t i = 0; i < peers; ++i) post(MessageRequest::Way::In, {sends[i].peer, landing(i), length});
      for (const Message& send : sends) post(MessageRequest::Way::Out, {send.peer, send.data + first, length});
      partials_.clear();
      for (int64_t i = 0; i < peers; ++i) partials_.emplace_back(landing(i));
      partials_.insert(partials_.begin() + std::max<int64_t>(peers_before, 1), own + first);
      for (int64_t at = 0; at < length; at += kSumElements) {
        const Range piece = {at, std::min(at + kSumElements, length)};
        for (int64_t i = 0; i < peers; ++i) job_.wait(requests_[i], piece.end * element_bytes(target.type));
        add_up(partials_, target + first, piece, stream);
      }
      finish_requests();
    }
  }

  Job& job_;
  int each_;

  int first_local_;
  std::unique_ptr<Communicator> local_;
  Memory staging_;
  std::vector<MessageRequest> requests_;

  std::vector<int> local_group_;
  std::vector<Message> local_sends_;
  std::vector<Message> local_receives_;
  std::vector<ConstElementPointer> partials_;
  int64_t bytes_ = 0;
};

}  // namespace

std::unique_ptr<Communicator> connect_across_ranks(Job& job, int each, int worker, Device& device,
                                                   std::unique_ptr<Communicator> local) {
  return std::make_unique<RankCommunicator>(job, each, worker, device, std::move(local));
}

}  // namespace soybean
