#include "engine/comm/nccl_network.h"

#include <nccl.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <set>
#include <thread>

#include "engine/core/error.h"
#include "engine/core/stopwatch.h"
#include "engine/core/text.h"
#include "engine/device/cuda/cuda_stream.h"

namespace soybean {

struct NcclNetwork::Shared {
  int workers = 0;
  double timeout_seconds = 0;
  ncclUniqueId id{};
  std::atomic<bool> aborted = false;
};

namespace {

using Members = std::vector<int>;

/// Communicators do not block, so that a wait can be given up; a call that is still in progress has not failed.
void check_nccl(ncclResult_t result, const char* call) {
  if (result == ncclSuccess || result == ncclInProgress) return;
  throw RunError("{} failed: {}. {} Run with NCCL_DEBUG=WARN for more.", call, ncclGetErrorString(result),
                 ncclGetLastError(nullptr));
}

/// Sorts groups into sets whose members do not overlap: one split of the communicator makes all of a set.
std::vector<std::vector<Members>> disjoint_sets(std::vector<Members> groups) {
  std::vector<std::vector<Members>> sets;
  while (!groups.empty()) {
    std::set<int> taken;
    std::vector<Members> left;
    sets.emplace_back();
    for (Members& group : groups) {
      const bool apart = std::none_of(group.begin(), group.end(), [&](int member) { return taken.contains(member); });
      if (apart) taken.insert(group.begin(), group.end());
      (apart ? sets.back() : left).push_back(std::move(group));
    }
    groups = std::move(left);
  }
  return sets;
}

/// All calls go to one stream in the program's order, so communicators that share the GPU never run at once.
ncclDataType_t nccl_type(ElementType type) {
  constexpr std::array kTypes = {ncclFloat32, ncclBfloat16, ncclInt32, ncclUint8};
  return kTypes[static_cast<size_t>(type)];
}

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(std::shared_ptr<NcclNetwork::Shared> shared, int worker, Stream& stream,
                   const std::vector<Members>& groups)
      : shared_(std::move(shared)),
        worker_(worker),
        issued_(kRemembered),
        greetings_(allocate_on_gpu(2 * shared_->workers * kAlignment)) {
    for (Issued& issued : issued_) issued.peers.reserve(shared_->workers);
    try {
      open_communicators(groups);
      greet_peers(stream);
    } catch (...) {
      abort_communicators();
      throw;
    }
  }

  NcclCommunicator(const NcclCommunicator&) = delete;
  NcclCommunicator& operator=(const NcclCommunicator&) = delete;

  ~NcclCommunicator() override {
    try {
      for (; !communicators_.empty(); communicators_.pop_back()) {
        ncclComm_t communicator = communicators_.back();
        if (communicator == nullptr) continue;
        complete(ncclCommFinalize(communicator), communicator, "ncclCommFinalize");
        ncclCommDestroy(communicator);
      }
    } catch (const std::exception&) {
      abort_communicators();
    }
  }

  void collective(CollectiveKind collective, std::span<const int> group, ConstElementPointer source,
                  ElementPointer target, int64_t count, Stream& stream) override {
    Issued& issued = next_issued(name_of(collective));
    issued.peers.assign(group.begin(), group.end());
    ncclComm_t communicator = by_group_.at(issued.peers);
    cudaStream_t native = native_stream(stream);
    if (collective == CollectiveKind::ReduceScatter) {
      complete(
          ncclReduceScatter(source.bytes, target.bytes, count, nccl_type(source.type), ncclSum, communicator, native),
          communicator, "ncclReduceScatter");
    } else if (collective == CollectiveKind::AllGather) {
      complete(ncclAllGather(source.bytes, target.bytes, count, nccl_type(source.type), communicator, native),
               communicator, "ncclAllGather");
    } else if (collective == CollectiveKind::AllReduce) {
      complete(ncclAllReduce(source.bytes, target.bytes, count * group.size(), nccl_type(source.type), ncclSum,
                             communicator, native),
               communicator, "ncclAllReduce");
    } else {
      all_to_all(source, target, count, std::ssize(group), communicator, native);
    }
    stream.record(issued.done);
    bytes_ += collective_bytes(collective, std::ssize(group), count, source.type);
  }

  void exchange(std::span<const Message> sends, std::span<const Message> receives, Stream& stream) override {
    Issued& issued = next_issued("send and receive");
    ncclComm_t world = communicators_.front();
    grouped(world, [&] {
      for (const Message& message : sends) {
        check_nccl(ncclSend(message.data.bytes, message.count, nccl_type(message.data.type), message.peer, world,
                            native_stream(stream)),
                   "ncclSend");
        issued.peers.push_back(message.peer);
        bytes_ += message.bytes();
      }
      for (const Message& message : receives) {
        check_nccl(ncclRecv(message.data.bytes, message.count, nccl_type(message.data.type), message.peer, world,
                            native_stream(stream)),
                   "ncclRecv");
        if (std::count(issued.peers.begin(), issued.peers.end(), message.peer) == 0)
          issued.peers.push_back(message.peer);
      }
    });
    stream.record(issued.done);
  }

  void await(Event& event) override {
    const auto reached = [&] {
      for (ncclComm_t communicator : communicators_) {
        if (communicator != nullptr) is_ready(communicator, "a transfer");
      }
      return static_cast<CudaEvent&>(event).reached();
    };
    poll(reached, [&] { return stalled_transfer(); });
  }

  int64_t bytes_moved() const override { return bytes_; }

  void halt() noexcept override {
    if (shared_->aborted) abort_communicators();
  }

 private:
  /// A recent transfer, kept so that a stall can be blamed on it.
  struct Issued {
    CudaEvent done;
    const char* what = "";
    Members peers;
  };
  static constexpr int64_t kRemembered = 1024;

  void open_communicators(const std::vector<Members>& groups) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    // Its parts then share its buffers, at the price of taking turns, which they do anyway.
    config.splitShare = 1;
    ncclComm_t& world = communicators_.emplace_back();
    check_nccl(ncclCommInitRankConfig(&world, shared_->workers, shared_->id, worker_, &config),
               "ncclCommInitRankConfig");
    complete(ncclInProgress, world, "ncclCommInitRankConfig");

    for (const std::vector<Members>& set : disjoint_sets(groups)) {
      const auto own = std::find_if(set.begin(), set.end(), [&](const Members& group) {
        return std::count(group.begin(), group.end(), worker_) > 0;
      });
      if (std::ssize(set.front()) == shared_->workers) {
        by_group_[set.front()] = world;
        continue;
      }
      ncclComm_t& part = communicators_.emplace_back();
      const int colour = own == set.end() ? NCCL_SPLIT_NOCOLOR : static_cast<int>(own - set.begin());
      complete(ncclCommSplit(world, colour, worker_, &part, &config), world, "ncclCommSplit");
      if (own == set.end()) continue;
      // One of NCCL's threads stores the new communicator.
      poll([&] { return __atomic_load_n(&part, __ATOMIC_ACQUIRE) != nullptr; },
           [] { return std::string("ncclCommSplit"); });
      complete(ncclInProgress, part, "ncclCommSplit");
      by_group_[*own] = part;
    }
  }

  // NCCL connects a pair, and allocates for it, on their first send. That must not happen in a step, when other GPUs'
  // kernels may already be waiting for this one.
  void greet_peers(Stream& stream) {
    std::array<std::vector<Message>, 2> legs;
    for (int peer = 0; peer < shared_->workers; ++peer) {
      for (int way = 0; way < 2 && peer != worker_; ++way) {
        legs[way].push_back({peer, reinterpret_cast<float*>(greetings_.get() + (2 * peer + way) * kAlignment), 1});
      }
    }
    exchange(legs[0], legs[1], stream);
    // An all-to-all is sends too, over its own communicator's connections.
    auto* data = reinterpret_cast<float*>(greetings_.get());
    for (const auto& [group, communicator] : by_group_) {
      await(issued_[(count_ - 1) % kRemembered].done);
      collective(CollectiveKind::AllToAll, group, data, data + shared_->workers * kAlignment / kElementBytes, 1,
                 stream);
    }
    await(issued_[(count_ - 1) % kRemembered].done);
    bytes_ = 0;
  }

  void all_to_all(ConstElementPointer source, ElementPointer target, int64_t count, [[maybe_unused]] int64_t members,
                  ncclComm_t communicator, cudaStream_t stream) {
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 0)
    complete(ncclAlltoAll(source.bytes, target.bytes, count, nccl_type(source.type), communicator, stream),
             communicator, "ncclAlltoAll");
#else
    grouped(communicator, [&] {
      for (int rank = 0; rank < members; ++rank) {
        check_nccl(ncclSend((source + rank * count).bytes, count, nccl_type(source.type), rank, communicator, stream),
                   "ncclSend");
        check_nccl(ncclRecv((target + rank * count).bytes, count, nccl_type(target.type), rank, communicator, stream),
                   "ncclRecv");
      }
    });
#endif
  }

  template <typename Calls>
  void grouped(ncclComm_t communicator, Calls calls) {
    check_nccl(ncclGroupStart(), "ncclGroupStart");
    try {
      calls();
    } catch (...) {
      ncclGroupEnd();
      throw;
    }
    complete(ncclGroupEnd(), communicator, "ncclGroupEnd");
  }

  static bool is_ready(ncclComm_t communicator, const char* call) {
    ncclResult_t state = ncclSuccess;
    check_nccl(ncclCommGetAsyncError(communicator, &state), "ncclCommGetAsyncError");
    check_nccl(state, call);
    return state == ncclSuccess;
  }

  /// Waits until a call has taken effect: for a transfer, until it is in its stream, not until it has run.
  void complete(ncclResult_t result, ncclComm_t communicator, const char* call) {
    check_nccl(result, call);
    poll([&] { return is_ready(communicator, call); }, [&] { return stalled_transfer(call); });
  }

  template <typename Done, typename Describe>
  void poll(Done done, Describe describe) {
    for (const Stopwatch stopwatch; !done();) {
      if (shared_->aborted) throw Aborted();
      const double waited = stopwatch.seconds();
      if (waited > shared_->timeout_seconds) {
        throw RunError("gave up after {} s on {}. Look for a GPU that has hung, or raise --timeout.",
                       shared_->timeout_seconds, describe());
      }
      // A call reaches its stream on a thread of NCCL's, sooner than the shortest sleep would end.
      if (waited < 2e-3) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(std::chrono::microseconds(50));
      }
    }
  }

  Issued& next_issued(const char* what) {
    Issued& issued = issued_[count_++ % kRemembered];
    issued.what = what;
    issued.peers.clear();
    return issued;
  }

  /// The oldest transfer that has not finished; or the last one, if the wait is for its `call` to be queued.
  std::string stalled_transfer(const char* call = nullptr) const {
    for (int64_t i = std::max<int64_t>(count_ - kRemembered, 0); i < count_; ++i) {
      const Issued& issued = issued_[i % kRemembered];
      if (issued.done.reached() && (call == nullptr || i + 1 < count_)) continue;
      std::vector<std::string> peers;
      for (const int peer : issued.peers) {
        if (peer != worker_) peers.push_back(std::to_string(peer));
      }
      return fmt::format("{} with worker {}", issued.what, join(peers, ", "));
    }
    return call != nullptr ? call : "this GPU's own kernels";
  }

  /// Aborting one communicator waits for the GPU, where another's kernel may be stuck, so all go in one group.
  void abort_communicators() noexcept {
    ncclGroupStart();
    for (ncclComm_t communicator : communicators_) {
      if (communicator != nullptr) ncclCommAbort(communicator);
    }
    ncclGroupEnd();
    communicators_.clear();
  }

  std::shared_ptr<NcclNetwork::Shared> shared_;
  int worker_;
  /// That of all workers, then one for each split; null where this worker is in no part of a split.
  std::deque<ncclComm_t> communicators_;
  std::map<Members, ncclComm_t> by_group_;
  std::vector<Issued> issued_;
  Memory greetings_;
  int64_t count_ = 0;
  int64_t bytes_ = 0;
};

}  // namespace

NcclNetwork::NcclNetwork(int workers, double timeout_seconds, Job& job) : shared_(std::make_shared<Shared>()) {
  shared_->workers = workers;
  shared_->timeout_seconds = timeout_seconds;
  // Unless the user says otherwise: connect collectives now and not in a step, and keep one machine's GPUs off the
  // network.
  setenv("NCCL_RUNTIME_CONNECT", "0", 0);
  if (job.machines() == 1) setenv("NCCL_SOCKET_IFNAME", "lo", 0);
  if (job.leads()) check_nccl(ncclGetUniqueId(&shared_->id), "ncclGetUniqueId");
  std::memcpy(&shared_->id, job.all_gather(id(), "starting NCCL").front().data(), sizeof shared_->id);
}

std::string NcclNetwork::id() const { return {reinterpret_cast<const char*>(&shared_->id), sizeof shared_->id}; }

std::unique_ptr<Communicator> NcclNetwork::connect(int worker, Device& device,
                                                   const std::vector<std::vector<int>>& groups) {
  return std::make_unique<NcclCommunicator>(shared_, worker, device.stream(Lane::Transfer), groups);
}

void NcclNetwork::abort() { shared_->aborted = true; }

std::string NcclNetwork::version() {
  int code = 0;
  check_nccl(ncclGetVersion(&code), "ncclGetVersion");
  return fmt::format("{}.{}.{}", code / 10000, code / 100 % 100, code % 100);
}

}  // namespace soybean
