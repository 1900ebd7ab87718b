#include "engine/comm/nccl_network.h"

#include <cstdlib>
#include <cstring>
#include <thread>

#include "engine/comm/nccl_communicators.h"
#include "engine/core/error.h"
#include "engine/core/stopwatch.h"
#include "engine/core/text.h"
#include "engine/device/cuda/cuda_stream.h"

namespace soybean {
namespace {

ncclDataType_t nccl_type(ElementType type) {
  constexpr std::array kTypes = {ncclFloat32, ncclBfloat16, ncclInt32, ncclUint8, ncclFloat64, ncclFloat16};
  return kTypes[static_cast<size_t>(type)];
}

void in_one_group(FunctionRef<void()> calls) {
  check_nccl(SOYBEAN_LAZY(ncclGroupStart)(), "ncclGroupStart");
  try {
    calls();
  } catch (...) {
    SOYBEAN_LAZY(ncclGroupEnd)();
    throw;
  }
  check_nccl(SOYBEAN_LAZY(ncclGroupEnd)(), "ncclGroupEnd");
}

/// All calls go to one stream in the program's order, so communicators that share the GPU never run at once.
class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(const std::shared_ptr<NcclNetwork::Shared>& shared, int worker, Stream& stream,
                   const Connections& connections)
      : shared_(shared),
        worker_(worker),
        stream_(stream),
        issued_(kRemembered),
        greetings_(allocate_on_gpu(2 * shared->workers * kAlignment)),
        all_to_all_(reinterpret_cast<AllToAll*>(find_library_function("ncclAlltoAll"))),
        communicators_(shared, worker, connections) {
    for (Issued& issued : issued_) issued.peers.reserve(shared->workers);
    try {
      greet_peers(connections);
    } catch (...) {
      communicators_.abort();
      throw;
    }
  }

  void collective(CollectiveKind collective, std::span<const int> group, ConstElementPointer source,
                  ElementPointer target, int64_t count, Stream& stream) override {
    Issued& issued = next_issued(name_of(collective));
    issued.peers.assign(group.begin(), group.end());
    ncclComm_t communicator = communicators_.of(issued.peers);
    cudaStream_t native = native_stream(stream);
    const ncclDataType_t type = nccl_type(source.type);
    communicators_.use([&] {
      if (collective == CollectiveKind::ReduceScatter) {
        SOYBEAN_NCCL(ncclReduceScatter, source.bytes, target.bytes, count, type, ncclSum, communicator, native);
      } else if (collective == CollectiveKind::AllGather) {
        SOYBEAN_NCCL(ncclAllGather, source.bytes, target.bytes, count, type, communicator, native);
      } else if (collective == CollectiveKind::AllReduce) {
        SOYBEAN_NCCL(ncclAllReduce, source.bytes, target.bytes, count * group.size(), type, ncclSum, communicator,
                     native);
      } else if (all_to_all_ != nullptr) {
        check_nccl(all_to_all_(source.bytes, target.bytes, count, type, communicator, native), "ncclAlltoAll");
      } else {
        in_one_group([&] {
          for (int rank = 0; rank < std::ssize(group); ++rank) {
            SOYBEAN_NCCL(ncclSend, (source + rank * count).bytes, count, type, rank, communicator, native);
            SOYBEAN_NCCL(ncclRecv, (target + rank * count).bytes, count, type, rank, communicator, native);
          }
        });
      }
    });
    mark_end(issued, stream);
    bytes_ += collective_bytes(collective, std::ssize(group), count, source.type);
  }

  void exchange(std::span<const Message> sends, std::span<const Message> receives, Stream& stream) override {
    Issued& issued = next_issued("send and receive");
    const auto calls = [&] {
      for (const Message& message : sends) {
        SOYBEAN_NCCL(ncclSend, message.data.bytes, message.count, nccl_type(message.data.type), message.peer,
                     communicators_.world(), native_stream(stream));
        issued.peers.push_back(message.peer);
        bytes_ += message.bytes();
      }
      for (const Message& message : receives) {
        SOYBEAN_NCCL(ncclRecv, message.data.bytes, message.count, nccl_type(message.data.type), message.peer,
                     communicators_.world(), native_stream(stream));
        if (std::ranges::count(issued.peers, message.peer) == 0) issued.peers.push_back(message.peer);
      }
    };
    communicators_.use([&] { in_one_group(calls); });
    mark_end(issued, stream);
  }

  void extend(const Connections& connections) override {
    communicators_.extend(connections);
    greet_peers(connections);
  }

  void supervise(FunctionRef<void()> queue) override { communicators_.guard(queue); }

  void await(Event& event) override {
    for (const Stopwatch stopwatch;;) {
      // NCCL does not say which rank is gone, and does not notice a machine that has vanished.
      shared_->job->require_every_rank();
      communicators_.check();
      if (static_cast<CudaEvent&>(event).reached()) return;
      if (shared_->aborted) throw Aborted();
      if (stopwatch.seconds() > shared_->timeout_seconds) communicators_.give_up_on(stalled_transfer());
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }

  int64_t bytes_moved() const override { return bytes_; }

  void halt() noexcept override {
    if (shared_->aborted) communicators_.abort();
  }

 private:
  /// NCCL has an all-to-all from 2.28 on.
  using AllToAll = ncclResult_t(const void*, void*, size_t, ncclDataType_t, ncclComm_t, cudaStream_t);

  /// A recent transfer, kept so that a stall can be blamed on it.
  struct Issued {
    CudaEvent done;
    const char* what = "";
    std::vector<int> peers;
  };
  static constexpr int64_t kRemembered = 1024;

  // NCCL connects a sender to a receiver, and allocates for them, on their first message. That must not happen in a
  // step, when other GPUs' kernels may already be waiting for this one.
  void greet_peers(const Connections& connections) {
    const int64_t bytes_before = bytes_;
    const auto place = [&](int64_t index) { return reinterpret_cast<float*>(greetings_.get() + index * kAlignment); };
    const auto greet = [&](FunctionRef<void()> transfer) {
      communicators_.guard(transfer);
      await(issued_[(count_ - 1) % kRemembered].done);
    };
    std::vector<Message> sends;
    std::vector<Message> receives;
    for (const auto& [from, to] : connections.messages) {
      if (!greeted_.messages.emplace(from, to).second) continue;
      if (from == worker_) sends.push_back({to, place(to), 1});
      if (to == worker_) receives.push_back({from, place(shared_->workers + from), 1});
    }
    greet([&] { exchange(sends, receives, stream_); });
    // An all-to-all is messages too, over its own communicator's connections.
    for (const std::vector<int>& group : connections.all_to_alls) {
      if (greeted_.all_to_alls.insert(group).second && std::ranges::count(group, worker_) > 0)
        greet([&] { collective(CollectiveKind::AllToAll, group, place(0), place(shared_->workers), 1, stream_); });
    }
    bytes_ = bytes_before;
  }

  Issued& next_issued(const char* what) {
    Issued& issued = issued_[count_++ % kRemembered];
    issued.what = what;
    issued.peers.clear();
    return issued;
  }

  /// An event inside a recording cannot be asked about.
  void mark_end(Issued& issued, Stream& stream) {
    cudaStreamCaptureStatus status{};
    SOYBEAN_CUDA(cudaStreamIsCapturing, native_stream(stream), &status);
    was_recorded_ = status != cudaStreamCaptureStatusNone;
    if (!was_recorded_) stream.record(issued.done);
  }

  /// The oldest transfer that has not finished.
  std::string stalled_transfer() const {
    if (was_recorded_) return "a step's transfers with " + communicators_.partners();
    for (int64_t i = std::max<int64_t>(count_ - kRemembered, 0); i < count_; ++i) {
      const Issued& issued = issued_[i % kRemembered];
      if (issued.done.reached()) continue;
      std::vector<std::string> peers;
      for (const int peer : issued.peers) {
        if (peer != worker_) peers.push_back(std::to_string(peer));
      }
      return fmt::format("{} with worker {}", issued.what, fmt::join(peers, ", "));
    }
    return "this GPU's own kernels";
  }

  std::shared_ptr<NcclNetwork::Shared> shared_;
  int worker_;
  Stream& stream_;
  /// The connections that have carried a message.
  Connections greeted_;
  std::vector<Issued> issued_;
  Memory greetings_;
  AllToAll* all_to_all_;
  NcclCommunicators communicators_;
  bool was_recorded_ = false;
  int64_t count_ = 0;
  int64_t bytes_ = 0;
};

}  // namespace

NcclNetwork::NcclNetwork(int workers, double timeout_seconds, Job& job) : shared_(std::make_shared<Shared>()) {
  shared_->job = &job;
  shared_->workers = workers;
  shared_->timeout_seconds = timeout_seconds;
  // Unless the user says otherwise: connect collectives now and not in a step, and keep one machine's GPUs off the
  // network.
  setenv("NCCL_RUNTIME_CONNECT", "0", 0);
  // Registering buffers makes ranks wait for each other while they record, and then rejects an arena from cudaMalloc.
  setenv("NCCL_GRAPH_REGISTER", "0", 0);
  if (job.machines() == 1) setenv("NCCL_SOCKET_IFNAME", "lo", 0);
  if (job.leads()) SOYBEAN_NCCL(ncclGetUniqueId, &shared_->id);
  std::memcpy(&shared_->id, job.all_gather(id(), "starting NCCL").front().data(), sizeof shared_->id);
}

std::string NcclNetwork::id() const { return {reinterpret_cast<const char*>(&shared_->id), sizeof shared_->id}; }

std::unique_ptr<Communicator> NcclNetwork::connect(int worker, Device& device, const Connections& connections) {
  return std::make_unique<NcclCommunicator>(shared_, worker, device.stream(Lane::Transfer), connections);
}

void NcclNetwork::abort() { shared_->aborted = true; }

}  // namespace soybean
