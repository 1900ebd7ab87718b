// The life of an NCCL communicator.

#include "tests/standin/nccl_communicator.h"

#include <algorithm>
#include <cstring>

using namespace soybean::standin;

namespace {

uint64_t unique_ids = 0;

std::shared_ptr<Clique> clique_for(const ncclUniqueId& id, int ranks) {
  static std::map<uint64_t, std::weak_ptr<Clique>> cliques;
  uint64_t number = 0;
  std::memcpy(&number, id.internal, sizeof number);
  require(number > 0 && number <= unique_ids, Fault::Value, "the id did not come from ncclGetUniqueId");
  std::erase_if(cliques, [](const auto& entry) { return entry.second.expired(); });
  auto clique = cliques[number].lock();
  if (!clique) {
    cliques[number] = clique = std::make_shared<Clique>();
    clique->members.resize(ranks);
  }
  return clique;
}

/// A config may leave `blocking` unset.
bool is_blocking(const ncclConfig_t* config, bool by_default) {
  const ncclConfig_t fresh = NCCL_CONFIG_INITIALIZER;
  require(!config || config->magic == fresh.magic, Fault::Value, "the config lacks NCCL_CONFIG_INITIALIZER");
  return !config || config->blocking == NCCL_CONFIG_UNDEF_INT ? by_default : config->blocking != 0;
}

/// Waits, without the lock, for the end of a blocking communicator's call.
ncclResult_t block_on(Communicator& communicator) {
  unblocked().notify_all();
  const auto finish = std::exchange(communicator.finish, nullptr);
  const auto ended = [&] { return communicator.clique->error != ncclSuccess || finish(); };
  require(unblocked().wait_for(machine_mutex(), std::chrono::milliseconds(machine().settings.patience_ms), ended),
          Fault::Usage, "would hang: another rank never makes this call");
  return communicator.clique->error;
}

void require_no_graph(const Communicator& communicator) {
  require(communicator.in_graphs.use_count() == 1, Fault::Usage,
          "would hang: a graph still holds the communicator's calls");
}

std::shared_ptr<Communicator> make_communicator(ncclComm_t* handle, std::shared_ptr<Clique> clique, int rank,
                                                bool blocking) {
  auto communicator = std::make_shared<Communicator>();
  communicator->clique = std::move(clique);
  communicator->rank = rank;
  communicator->blocking = blocking;
  create(handle, communicator);
  return communicator;
}

void require_idle(const Communicator& communicator) {
  require(!communicator.finish, Fault::Usage,
          "the communicator's last call is in progress; poll ncclCommGetAsyncError to success first");
}

void end_call(Communicator& communicator) {
  communicator.finish = nullptr;
  for (const auto& stream : std::exchange(communicator.held, {})) --stream->nccl_holds;
}

/// A split or a finalization goes on in the background even when it returns ncclSuccess.
ncclResult_t started_in_background() { return one_in(2) ? ncclSuccess : ncclInProgress; }

}  // namespace

namespace soybean::standin {

std::deque<Communicator::Transfer>& Communicator::outstanding() {
  while (!transfers_.empty() && transfers_.front().end.reached()) transfers_.pop_front();
  return transfers_;
}

std::shared_ptr<Communicator> idle_communicator(ncclComm_t handle) {
  auto communicator = lookup<Communicator>(handle);
  require_idle(*communicator);
  require(!communicator->clique->members[communicator->rank].leaving, Fault::Usage, "the communicator is finalized");
  return communicator;
}

ncclResult_t nccl_code(const Rejection& rejection) {
  last_nccl_error() = rejection.reason;
  return rejection.fault == Fault::Usage ? ncclInvalidUsage : ncclInvalidArgument;
}

}  // namespace soybean::standin

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  return enter("ncclGetVersion", nccl_code, [&] {
    require(version != nullptr, Fault::Value, "the place for the result is null");
    *version = machine().settings.nccl_version;
    return ncclSuccess;
  });
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return enter("ncclGetUniqueId", nccl_code, [&] {
    require(id != nullptr, Fault::Value, "the place for the result is null");
    *id = {};
    std::memcpy(id->internal, &++unique_ids, sizeof unique_ids);
    return ncclSuccess;
  });
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* handle, int ranks, ncclUniqueId id, int rank, ncclConfig_t* config) {
  return enter("ncclCommInitRankConfig", nccl_code, [&] {
    if (!has_gpu()) return ncclUnhandledCudaError;
    require_no_ban();

    require(rank >= 0 && rank < ranks, Fault::Value, "there is no rank ", rank, " among ", ranks);
    const auto clique = clique_for(id, ranks);
    require(clique->size() == ranks, Fault::Usage, "another rank said there are ", clique->size(), ", not ", ranks);
    require(!clique->members[rank].device, Fault::Usage, "rank ", rank, " has already joined");
    const auto communicator = make_communicator(handle, clique, rank, is_blocking(config, true));

    const int device = host_thread().device;
    if (std::ranges::any_of(clique->members, [&](const auto& member) { return member.device == device; })) {
      clique->fail(text("two ranks are on GPU ", device));
    }
    clique->members[rank].device = device;
    machine().nccl_memory[device] += machine().settings.nccl_memory_bytes;
    const auto all_joined = [clique] {
      return std::ranges::all_of(clique->members, [](const auto& member) { return member.device.has_value(); });
    };
    if (!communicator->blocking && clique->error == ncclSuccess && all_joined() && one_in(2)) return ncclSuccess;
    communicator->finish = all_joined;
    return communicator->blocking ? block_on(*communicator) : ncclInProgress;
  });
}

ncclResult_t ncclCommSplit(ncclComm_t handle, int color, int key, ncclComm_t* child, ncclConfig_t* config) {
  return enter("ncclCommSplit", nccl_code, [&] {
    const auto parent = idle_communicator(handle);
    if (parent->clique->error != ncclSuccess) return parent->clique->error;
    require_no_ban();
    const bool blocking = is_blocking(config, parent->blocking);
    require(child != nullptr, Fault::Value, "the place for the result is null");
    require(color >= 0 || color == NCCL_SPLIT_NOCOLOR, Fault::Value, "the color must not be negative");
    require(parent->outstanding().empty(), Fault::Usage, "the communicator has outstanding operations");

    Part part;
    part.rank = parent->rank;
    part.color = color;
    part.key = key;
    // The child is written only when the parent reports success.
    *child = NCCL_COMM_NULL;
    parent->finish = [child, blocking, seat = parent->clique->join(std::move(part))] {
      if (seat.part().child) make_communicator(child, seat.part().child, seat.part().child_rank, blocking);
      return seat.meeting->matched;
    };
    return parent->blocking ? block_on(*parent) : started_in_background();
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* state) {
  return enter("ncclCommGetAsyncError", nccl_code, [&] {
    const auto communicator = lookup<Communicator>(handle);
    require(state != nullptr, Fault::Value, "the place for the result is null");
    const ncclResult_t& error = communicator->clique->error;
    if (communicator->finish) {
      if (error == ncclSuccess && !one_in(4) && communicator->finish()) end_call(*communicator);
    } else if (!communicator->outstanding().empty() && one_in(8)) {
      // Seldom, or a program that checks for errors while it waits would never see its transfers starved.
      poll(communicator->outstanding().back().end);
    }
    *state = error == ncclSuccess && communicator->finish ? ncclInProgress : error;
    return ncclSuccess;
  });
}

ncclResult_t ncclCommFinalize(ncclComm_t handle) {
  return enter("ncclCommFinalize", nccl_code, [&] {
    const auto communicator = idle_communicator(handle);
    if (communicator->clique->error != ncclSuccess) return communicator->clique->error;
    communicator->clique->members[communicator->rank].leaving = true;
    communicator->finish = [self = communicator.get()] {
      return std::ranges::all_of(self->outstanding(), poll, &Communicator::Transfer::end) &&
             std::ranges::all_of(self->clique->members, &Clique::Member::leaving);
    };
    return started_in_background();
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t handle) {
  return enter("ncclCommDestroy", nccl_code, [&] {
    if (!handle) return ncclSuccess;
    const auto communicator = lookup<Communicator>(handle);
    require_no_ban();
    require(communicator->clique->error == ncclSuccess, Fault::Usage, "the communicator failed; use ncclCommAbort");
    require_idle(*communicator);
    require_no_graph(*communicator);
    while (!communicator->outstanding().empty()) block_until(Mark(communicator->outstanding().front().end));
    communicator->clique->members[communicator->rank].leaving = true;
    destroy<Communicator>(handle);
    return ncclSuccess;
  });
}

ncclResult_t ncclCommAbort(ncclComm_t handle) {
  return enter("ncclCommAbort", nccl_code, [&] {
    if (!handle) return ncclSuccess;
    const auto communicator = lookup<Communicator>(handle);
    require_no_graph(*communicator);
    end_call(*communicator);
    for (const auto& transfer : communicator->outstanding()) abandon(transfer.seat);
    communicator->clique->members[communicator->rank].leaving = true;
    destroy<Communicator>(handle);
    return ncclSuccess;
  });
}

const char* ncclGetErrorString(ncclResult_t result) {
  constexpr const char* kTexts[] = {"no error",       "unhandled cuda error", "unhandled system error",
                                    "internal error", "invalid argument",     "invalid usage",
                                    "remote error",   "operation in progress"};
  return static_cast<size_t>(result) < std::size(kTexts) ? kTexts[result] : "unknown result code";
}

const char* ncclGetLastError(ncclComm_t /*handle*/) {
  // A copy, because another thread may fail while the caller reads it.
  thread_local std::string message;
  const std::lock_guard lock(machine_mutex());
  message = last_nccl_error();
  return message.c_str();
}

}  // extern "C"
