#include "engine/comm/nccl_communicators.h"

#include <fmt/ranges.h>

#include <future>

#include "engine/core/error.h"
#include "engine/core/log.h"
#include "engine/core/stopwatch.h"
#include "engine/device/cuda/cuda_calls.h"

namespace soybean {
namespace {

using Members = std::vector<int>;

/// How long a call may go on once another worker has failed, and an abort may take.
constexpr double kGraceSeconds = 2;
constexpr std::chrono::seconds kLongestAbort(30);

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

void add_partners(int worker, const Connections& connections, std::set<int>& partners) {
  for (const Members& group : connections.groups) {
    if (std::ranges::count(group, worker) > 0) partners.insert(group.begin(), group.end());
  }
  for (const auto& [from, to] : connections.messages) {
    if (from == worker || to == worker) partners.insert({from, to});
  }
  partners.erase(worker);
}

ncclConfig_t blocking_config() {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 1;
  // Communicators split from this one then share its buffers, at the price of taking turns, which they do anyway.
  config.splitShare = 1;
  return config;
}

}  // namespace

void check_nccl(ncclResult_t result, const char* call) {
  if (result == ncclSuccess) return;
  throw RunError("{} failed: {}. {} Run with NCCL_DEBUG=WARN for more.", call, SOYBEAN_LAZY(ncclGetErrorString)(result),
                 SOYBEAN_LAZY(ncclGetLastError)(nullptr));
}

NcclCommunicators::NcclCommunicators(std::shared_ptr<NcclNetwork::Shared> shared, int worker,
                                     const Connections& connections)
    : shared_(std::move(shared)),
      worker_(worker),
      watchdog_(
          [this](double seconds) { return seconds > (shared_->aborted ? kGraceSeconds : shared_->timeout_seconds); },
          [this] { rescue(); }) {
  SOYBEAN_CUDA(cudaGetDevice, &gpu_);
  add_partners(worker, connections, partners_);
  try {
    guard([&] { use([&] { open(); }); });
    guard([&] { use([&] { split(connections); }); });
  } catch (...) {
    live_ = true;
    abort();
    throw;
  }
  live_ = true;
}

NcclCommunicators::~NcclCommunicators() {
  if (overdue_ || shared_->aborted) abort();
  if (!live_.exchange(false)) return;
  watchdog_.guard([&] {
    const std::lock_guard lock(in_use_);
    std::for_each(all_.rbegin(), all_.rend(), SOYBEAN_LAZY(ncclCommDestroy));
  });
}

std::string NcclCommunicators::partners() const {
  return fmt::format("worker{} {}", partners_.size() == 1 ? "" : "s", fmt::join(partners_, ", "));
}

void NcclCommunicators::open() {
  ncclConfig_t config = blocking_config();
  ncclComm_t made = nullptr;
  SOYBEAN_NCCL(ncclCommInitRankConfig, &made, shared_->workers, shared_->id, worker_, &config);
  all_.push_back(made);
}

void NcclCommunicators::extend(const Connections& connections) {
  add_partners(worker_, connections, partners_);
  guard([&] { use([&] { split(connections); }); });
}

void NcclCommunicators::split(const Connections& connections) {
  std::vector<Members> groups;
  for (const Members& group : connections.groups) {
    if (groups_.insert(group).second) groups.push_back(group);
  }
  ncclConfig_t config = blocking_config();
  ncclComm_t made = nullptr;
  for (const std::vector<Members>& set : disjoint_sets(std::move(groups))) {
    if (std::ssize(set.front()) == shared_->workers) {
      by_group_[set.front()] = world();
      continue;
    }
    const auto own =
        std::ranges::find_if(set, [&](const Members& group) { return std::ranges::count(group, worker_) > 0; });
    SOYBEAN_NCCL(ncclCommSplit, world(), own == set.end() ? NCCL_SPLIT_NOCOLOR : static_cast<int>(own - set.begin()),
                 worker_, &made, &config);
    if (own != set.end()) all_.push_back(by_group_[*own] = made);
  }
}

void NcclCommunicators::guard(FunctionRef<void()> work) {
  try {
    watchdog_.guard(work);
  } catch (const RunError&) {
    // After a rescue, whatever failed did so because of it.
    require_not_overdue();
    throw;
  }
  require_not_overdue();
}

// Only a rescue can be holding the lock, and it may be waiting for this thread to destroy a graph.
void NcclCommunicators::use(FunctionRef<void()> calls) {
  std::unique_lock lock(in_use_, std::defer_lock);
  while (!lock.try_lock()) require_not_overdue();
  require_not_overdue();
  calls();
}

void NcclCommunicators::check() {
  use([&] {
    if (!live_) throw Aborted();
    for (ncclComm_t communicator : all_) {
      ncclResult_t state = ncclSuccess;
      SOYBEAN_NCCL(ncclCommGetAsyncError, communicator, &state);
      check_nccl(state, "a transfer");
    }
  });
}

// Aborting one communicator waits for the GPU, where another's kernel may be stuck, so all go in one group.
void NcclCommunicators::abort() noexcept {
  if (!live_.exchange(false)) return;
  SOYBEAN_LAZY(ncclGroupStart)();
  std::ranges::for_each(all_, SOYBEAN_LAZY(ncclCommAbort));
  SOYBEAN_LAZY(ncclGroupEnd)();
}

// NCCL promises a safe abort only with no thread inside it. Where one is, a program ends itself instead; for a caller
// that does not, the abort is still the only way out.
void NcclCommunicators::rescue() {
  overdue_ = true;
  const auto report = [&] {
    // Another worker's failure is the cause, and is reported as that.
    if (!shared_->aborted)
      report_hang(fmt::format("worker {}: {}", worker_, gave_up_on("NCCL's work with " + partners())));
  };
  std::unique_lock lock(in_use_, std::defer_lock);
  const Stopwatch waited;
  while (!lock.try_lock() && waited.seconds() < kGraceSeconds)
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  if (!lock.owns_lock()) report();
  const std::future<void> aborting = std::async(std::launch::async, [&] {
    cudaSetDevice(gpu_);
    abort();
  });
  if (aborting.wait_for(kLongestAbort) == std::future_status::timeout) report();
}

void NcclCommunicators::require_not_overdue() const {
  if (!overdue_) return;
  if (shared_->aborted) throw Aborted();
  give_up_on("a transfer with " + partners());
}

std::string NcclCommunicators::gave_up_on(const std::string& what) const {
  return fmt::format("gave up after {} s on {}. Look for a GPU that has hung, or raise --timeout.",
                     shared_->timeout_seconds, what);
}

void NcclCommunicators::give_up_on(const std::string& what) const { throw RunError("{}", gave_up_on(what)); }

}  // namespace soybean
