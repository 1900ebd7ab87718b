#include "engine/comm/local_network.h"

#include <algorithm>
#include <chrono>
#include <thread>

#include "engine/comm/message_communicator.h"
#include "engine/core/error.h"

namespace soybean {

class LocalNetwork::Endpoint final : public MessageCommunicator {
 public:
  Endpoint(LocalNetwork& network, int worker, Device& device)
      : MessageCommunicator(worker, device), network_(network), device_(device) {
    if (!device.is_host()) {
      ready_ = device.make_event();
      done_ = device.make_event();
    }
  }

  void exchange(std::span<const Message> sends, std::span<const Message> receives, Stream& stream) override {
    post(sends, stream);
    for (const Message& message : receives) {
      stream.apply(BoxOp::run(message.data, message.count, take(message.peer, message.count, stream)));
    }
    finish(sends, receives, stream);
  }

  void await(Event& event) override {
    while (!device_.reached(event)) {
      if (network_.aborted_) throw Aborted();
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }

  int64_t bytes_moved() const override { return bytes_; }

 private:
  void reduce_scatter(std::span<const int> group, std::span<const Message> sends, ConstElementPointer own,
                      ElementPointer target, Stream& stream) override {
    const int64_t count = sends.front().count;
    post(sends, stream);
    partials_.clear();
    for (const int member : group) partials_.push_back(member == worker() ? own : take(member, count, stream));
    add_up(partials_, target, {0, count}, stream);
    // Each peer that was sent to was also received from.
    finish(sends, sends, stream);
  }

  template <typename Write>
  void tell(int peer, Write write) {
    Inbox& inbox = network_.inboxes_[peer];
    {
      const std::lock_guard lock(inbox.mutex);
      write(inbox.from[worker()]);
    }
    inbox.changed.notify_one();
  }

  /// Waits until `peer` has raised `flag`, and lowers it.
  Note hear(int peer, bool Note::*flag) {
    Inbox& inbox = network_.inboxes_[worker()];
    std::unique_lock lock(inbox.mutex);
    Note& note = inbox.from[peer];
    inbox.changed.wait(lock, [&] { return note.*flag || network_.aborted_; });
    if (network_.aborted_) throw Aborted();
    note.*flag = false;
    return note;
  }

  void post(std::span<const Message> sends, Stream& stream) {
    if (ready_) stream.record(*ready_);
    for (const Message& message : sends) {
      tell(message.peer, [&](Note& note) {
        note.data = message.data;
        note.count = message.count;
        note.ready = ready_.get();
        note.posted = true;
      });
    }
  }

  /// The data that `peer` has posted, which the stream may read until `finish`.
  ConstElementPointer take(int peer, int64_t count, Stream& stream) {
    const Note note = hear(peer, &Note::posted);
    SOYBEAN_ASSERT(note.count == count);
    if (note.ready != nullptr) stream.wait(*note.ready);
    bytes_ += count * element_bytes(note.data.type);
    return note.data;
  }

  void finish(std::span<const Message> sends, std::span<const Message> receives, Stream& stream) {
    if (done_) stream.record(*done_);
    for (const Message& message : receives) {
      tell(message.peer, [&](Note& note) {
        note.done = done_.get();
        note.acknowledged = true;
      });
    }
    for (const Message& message : sends) {
      const Note note = hear(message.peer, &Note::acknowledged);
      if (note.done != nullptr) stream.wait(*note.done);
    }
  }

  LocalNetwork& network_;

  Device& device_;
  std::unique_ptr<Event> ready_;
  std::unique_ptr<Event> done_;

  std::vector<ConstElementPointer> partials_;
  int64_t bytes_ = 0;
};

LocalNetwork::LocalNetwork(int workers) : inboxes_(workers) {
  for (Inbox& inbox : inboxes_) inbox.from.resize(workers);
}

std::unique_ptr<Communicator> LocalNetwork::connect(int worker, Device& device) {
  return std::make_unique<Endpoint>(*this, worker, device);
}

void LocalNetwork::abort() {
  aborted_ = true;
  for (Inbox& inbox : inboxes_) {
    // Holding the lock keeps the news from falling between a waiter's test and its sleep.
    const std::lock_guard lock(inbox.mutex);
    inbox.changed.notify_all();
  }
}

}  // namespace soybean
