#include "engine/comm/relayed_job.h"

#include <numeric>

#include "tests/support/catch.h"
#include "tests/support/thread_job.h"

namespace soybean {
namespace {

using Way = MessageRequest::Way;

/// Two ranks in this process. As in Gloo, a chunk is written in the background, once both ends have started it.
class RelayedPair {
 public:
  RelayedPair() : jobs_{make(0), make(1)} {}
  RelayedPair(const RelayedPair&) = delete;
  RelayedPair& operator=(const RelayedPair&) = delete;
  ~RelayedPair() { cut(); }

  RelayedJob& operator[](int rank) { return *jobs_[rank]; }

  void cut() {
    const std::lock_guard lock(mutex_);
    is_cut_ = true;
    changed_.notify_all();
  }

 private:
  /// Each array has the sender's and then the receiver's.
  struct Channel {
    std::array<std::vector<std::span<std::byte>>, 2> started;
    std::array<size_t, 2> awaited{};
    size_t passed = 0;
  };

  std::unique_ptr<RelayedJob> make(int rank) {
    const auto carry = [this, rank](const RelayedJob::Route& route, std::span<const std::span<std::byte>> chunks) {
      const size_t end = route.way == Way::Out ? 0 : 1;
      std::unique_lock lock(mutex_);
      Channel& channel = channels_[{end == 0 ? rank : route.rank, route.tag}];
      auto& [sent, expected] = channel.started;
      channel.started[end].insert(channel.started[end].end(), chunks.begin(), chunks.end());
      for (; channel.passed < std::min(sent.size(), expected.size()); ++channel.passed) {
        SOYBEAN_ASSERT(sent[channel.passed].size() == expected[channel.passed].size());
        std::ranges::copy(sent[channel.passed], expected[channel.passed].begin());
      }
      changed_.notify_all();
      changed_.wait(lock, [&] { return is_cut_ || channel.passed > channel.awaited[end]; });
      if (is_cut_) throw RunError("the wire is cut");
      ++channel.awaited[end];
    };
    return std::make_unique<RelayedJob>(rank, std::vector<Job::Member>{{0, "a"}, {1, "b"}}, carry);
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  bool is_cut_ = false;
  /// By sender and tag.
  std::map<std::pair<int, int>, Channel> channels_;
  std::array<std::unique_ptr<RelayedJob>, 2> jobs_;
};

TEST_CASE("relayed messages arrive whole, in order within a tag and in any order between tags", "[engine]") {
  constexpr int64_t kWindow = RelayedJob::kChunkBytes * RelayedJob::kChunksInFlight;
  const std::vector<std::pair<int, int64_t>> messages = {{1, 4}, {1, 2 * kWindow + 4}, {1, 8}, {2, kWindow}, {3, 0}};
  std::vector<std::vector<int32_t>> sent;
  std::vector<std::vector<int32_t>> received;
  std::vector<MessageRequest> sends;
  std::vector<MessageRequest> receives;
  for (const auto& [tag, bytes] : messages) {
    std::vector<int32_t>& values = sent.emplace_back(bytes / 4);
    std::iota(values.begin(), values.end(), static_cast<int32_t>(bytes));
    sends.push_back({Way::Out, 1, tag, values.data(), bytes});
    receives.push_back({Way::In, 0, tag, received.emplace_back(bytes / 4).data(), bytes});
  }
  RelayedPair jobs;
  auto sending = std::async(std::launch::async, [&] {
    for (MessageRequest& request : sends) jobs[0].post(request);
    for (const MessageRequest& request : sends) jobs[0].wait(request, request.bytes);
  });
  for (const int i : {4, 3, 0, 1, 2}) jobs[1].pass(receives[i], "testing");
  sending.get();
  const bool is_same = received == sent;
  CHECK(is_same);
}

TEST_CASE("a relayed message does not write to the memory of an abandoned request", "[engine]") {
  RelayedPair jobs;
  int sent = 7;
  int received = 0;
  MessageRequest receive = {Way::In, 0, 1, &received, sizeof received};
  jobs[1].post(receive);
  jobs[1].abandon();
  jobs[0].pass({Way::Out, 1, 1, &sent, sizeof sent}, "testing");
  jobs[0].flush(60);
  CHECK_THROWS_AS(jobs[1].is_done(receive), Aborted);
  CHECK(received == 0);
}

TEST_CASE("a transfer that fails names the lost rank in every later call", "[engine]") {
  RelayedPair jobs;
  jobs[0].require_every_rank();
  jobs.cut();
  CHECK_FAILS(RunError, "lost rank 1 on b: the wire is cut", jobs[0].all_gather("", "testing"));
  jobs[0].lose(0, "a later reason");
  jobs[0].abandon();
  CHECK_FAILS(RunError, "lost rank 1 on b: the wire is cut", jobs[0].all_gather("", "testing"));
  CHECK_THROWS_AS(jobs[0].require_every_rank(), RunError);
}

TEST_CASE("ranks that make different calls are all told so, and stay in step", "[engine]") {
  auto ranks = ThreadJob::run({"a", "a", "b"}, [&](const std::shared_ptr<Job>& job) {
    const bool differs = job->rank() == 2;
    std::vector<std::byte> pieces(differs ? 3000 : 3);
    std::vector<std::string> said = {message_of<InputError>([&] {
                                       differs ? job->all_gather(pieces, "saving")
                                               : job->require_same("the batch", "8");
                                     }),
                                     message_of<InputError>([&] { job->all_gather(pieces, "saving"); })};
    for (const size_t length : {size_t{128}, size_t{129}})
      said.push_back(job->all_gather(std::string(length * job->rank(), 'x'), "testing").back());
    return said;
  });
  for (auto& rank : ranks) {
    const std::vector<std::string> said = rank.get();
    CHECK(said[0].find("rank 0 on a is comparing the batch, while rank 2 on b is saving") != std::string::npos);
    CHECK(said[1].find("rank 0 on a has 1 bytes, and rank 2 on b has 1000") != std::string::npos);
    CHECK(said[2] == std::string(256, 'x'));
    CHECK(said[3] == std::string(258, 'x'));
  }
}

}  // namespace
}  // namespace soybean
