#pragma once

#include <cstring>
#include <deque>
#include <future>
#include <map>
#include <memory>
#include <tuple>

#include "engine/comm/job.h"

namespace soybean {

/// A rank that is a thread of this process, on a machine that need not exist.
class ThreadJob final : public Job {
 public:
  /// Runs `body(job)` as one rank on each of `hosts`, and returns what each returned or threw.
  template <typename Body>
  static auto run(const std::vector<std::string>& hosts, Body body) {
    std::vector<Member> members;
    for (const std::string& host : hosts) members.push_back({static_cast<int>(members.size()), host});
    const auto mail = std::make_shared<Mail>();
    std::vector<std::future<std::invoke_result_t<Body, std::shared_ptr<Job>>>> ranks;
    for (const Member& member : members) {
      const std::shared_ptr<Job> job(new ThreadJob(member.number, members, mail));
      job->set_timeout(60);
      ranks.push_back(std::async(std::launch::async, body, job));
    }
    for (const auto& rank : ranks) rank.wait();
    return ranks;
  }

 private:
  struct Mail {
    std::mutex mutex;
    /// By sender, receiver and tag.
    std::map<std::tuple<int, int, int>, std::deque<std::string>> queues;
  };

  ThreadJob(int rank, const std::vector<Member>& members, std::shared_ptr<Mail> mail)
      : Job(rank, members), mail_(std::move(mail)) {}

  void start(MessageRequest& request) override {
    if (request.way == MessageRequest::Way::In) return expected_.push_back(&request);
    const std::lock_guard lock(mail_->mutex);
    mail_->queues[{rank(), request.rank, request.tag}].emplace_back(static_cast<const char*>(request.data),
                                                                    request.bytes);
    request.done = request.bytes;
  }

  void advance() override {
    const std::lock_guard lock(mail_->mutex);
    std::erase_if(expected_, [&](MessageRequest* request) {
      std::deque<std::string>& queue = mail_->queues[{request->rank, rank(), request->tag}];
      if (queue.empty()) return false;
      SOYBEAN_ASSERT(std::ssize(queue.front()) == request->bytes);
      std::memcpy(request->data, queue.front().data(), request->done = request->bytes);
      queue.pop_front();
      return true;
    });
  }

  std::shared_ptr<Mail> mail_;
  std::vector<MessageRequest*> expected_;
};

}  // namespace soybean
