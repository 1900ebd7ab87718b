#include <dlfcn.h>
#include <mpi.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <map>
#include <thread>

#include "engine/comm/launcher.h"

#include "engine/comm/watchdog.h"
#include "engine/core/log.h"

// MPI is opened when it is first needed, so that a process without a launcher runs where none is installed.
#define SOYBEAN_MPI(function)                                                                 \
  [] {                                                                                        \
    static const auto found = reinterpret_cast<decltype(&(function))>(mpi_symbol(#function)); \
    return found;                                                                             \
  }()
// Open MPI's handles are the addresses of its variables.
#undef OMPI_PREDEFINED_GLOBAL
#define OMPI_PREDEFINED_GLOBAL(type, global) reinterpret_cast<type>(SOYBEAN_MPI(global))

namespace soybean {
namespace {

void* mpi_symbol(const char* name) {
  // MPI's plug-ins look for its symbols among the process's own.
  void* library = dlopen(SOYBEAN_MPI_FILE, RTLD_LAZY | RTLD_GLOBAL);
  // A program that links MPI has its own copies of those variables, and the library uses them.
  void* symbol = library != nullptr ? dlsym(RTLD_DEFAULT, name) : nullptr;
  if (symbol != nullptr) return symbol;
  throw InputError("MPI cannot be opened: {}. Install it, and add the folder of {} to LD_LIBRARY_PATH.", dlerror(),
                   SOYBEAN_MPI_FILE);
}

/// Messages travel in chunks: MPI's counts are ints, and a receiver can add up one chunk while the next arrives.
constexpr int64_t kChunkBytes = int64_t{2} << 20U;
/// Enough chunks to cover the handshake that starts each. With all under way at once, all would finish last.
constexpr int kChunksInFlight = 8;
/// Starting takes a few seconds on a busy machine, however short the timeout for transfers.
constexpr double kLeastStartSeconds = 10;

void check_mpi(int code, const char* call) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  SOYBEAN_MPI(MPI_Error_string)(code, text.data(), &length);
  throw RunError("{} failed: {}", call, text.data());
}

/// The job's ranks, with each machine's together, and otherwise in the launcher's order.
std::vector<Job::Member> find_members(int size) {
  using Host = std::array<char, MPI_MAX_PROCESSOR_NAME + 1>;
  Host own{};
  int length = 0;
  check_mpi(SOYBEAN_MPI(MPI_Get_processor_name)(own.data(), &length), "MPI_Get_processor_name");
  std::vector<Host> hosts(size);
  check_mpi(
      SOYBEAN_MPI(MPI_Allgather)(own.data(), sizeof own, MPI_CHAR, hosts.data(), sizeof own, MPI_CHAR, MPI_COMM_WORLD),
      "MPI_Allgather");
  std::vector<Job::Member> members;
  std::map<std::string, int> first_on;
  for (int number = 0; number < size; ++number) {
    members.push_back({number, hosts[number].data()});
    first_on.try_emplace(members.back().host, number);
  }
  std::stable_sort(members.begin(), members.end(),
                   [&](const auto& a, const auto& b) { return first_on[a.host] < first_on[b.host]; });
  return members;
}

/// Reports a hang unless it is destroyed in time. It is for MPI's calls that block, and cannot be left.
std::unique_ptr<Watchdog> set_deadline(double seconds, const char* verb) {
  const auto report = [=] {
    report_hang(fmt::format(
        "gave up after {} s waiting for the other ranks to {}. Look for one that has hung, or raise --timeout.",
        seconds, verb));
  };
  auto watchdog = std::make_unique<Watchdog>([=](double waited) { return waited > seconds; }, report);
  watchdog->guard_the_rest();
  return watchdog;
}

class MpiJob final : public Job {
 public:
  /// Unless it `owns` MPI, the program has started that, and will end it.
  MpiJob(int rank, const std::vector<Member>& members, bool owns) : Job(rank, members), owns_(owns) {
    for (const Member& member : members) numbers_.push_back(member.number);
  }

  // The leader, which has the most to do, comes here last. So only its wait says that another rank has stalled.
  void leave() override {
    if (!owns_) return;
    const auto deadline = leads() ? set_deadline(timeout_seconds(), "end") : nullptr;
    SOYBEAN_MPI(MPI_Finalize)();
  }

  void kill(int status) override {
    abandon();
    SOYBEAN_MPI(MPI_Abort)(MPI_COMM_WORLD, status);
  }

 private:
  /// A request under way. Its chunks from `done` up to `started` are in a ring.
  struct Flight {
    MessageRequest* request = nullptr;
    int64_t started = 0;
    std::array<MPI_Request, kChunksInFlight> chunks{};

    MPI_Request* chunk_at(int64_t byte) { return &chunks[byte / kChunkBytes % kChunksInFlight]; }
  };

  void start(MessageRequest& request) override { start_chunks(flights_.emplace_back(Flight{&request})); }

  void start_chunks(Flight& flight) const {
    const MessageRequest& request = *flight.request;
    while (flight.started < std::min(request.bytes, request.done + kChunksInFlight * kChunkBytes)) {
      void* data = static_cast<std::byte*>(request.data) + flight.started;
      const auto count = static_cast<int>(std::min(kChunkBytes, request.bytes - flight.started));
      MPI_Request* chunk = flight.chunk_at(flight.started);
      if (request.way == MessageRequest::Way::Out) {
        check_mpi(
            SOYBEAN_MPI(MPI_Isend)(data, count, MPI_BYTE, numbers_[request.rank], request.tag, MPI_COMM_WORLD, chunk),
            "MPI_Isend");
      } else {
        check_mpi(
            SOYBEAN_MPI(MPI_Irecv)(data, count, MPI_BYTE, numbers_[request.rank], request.tag, MPI_COMM_WORLD, chunk),
            "MPI_Irecv");
      }
      flight.started += count;
    }
  }

  void advance() override {
    for (Flight& flight : flights_) {
      MessageRequest& request = *flight.request;
      while (request.done < flight.started) {
        int finished = 0;
        const int code = SOYBEAN_MPI(MPI_Test)(flight.chunk_at(request.done), &finished, MPI_STATUS_IGNORE);
        if (code != MPI_SUCCESS) check_mpi(code, ("a transfer with " + name(request.rank)).c_str());
        if (finished == 0) break;
        request.done = std::min(request.done + kChunkBytes, request.bytes);
      }
      start_chunks(flight);
    }
    std::erase_if(flights_, [](const Flight& flight) { return flight.request->done == flight.request->bytes; });
  }

  bool owns_;
  std::vector<int> numbers_;
  std::vector<Flight> flights_;
};

}  // namespace

std::shared_ptr<Job> join_job(double timeout_seconds) {
  require_joinable_launcher();
  const std::optional<int64_t> launched = launched_ranks();
  if (launched.value_or(1) == 1) return std::make_shared<Job>();
  const auto deadline = set_deadline(std::max(timeout_seconds, kLeastStartSeconds), "start");
  int provided = 0;
  int started = 0;
  SOYBEAN_MPI(MPI_Initialized)(&started);
  check_mpi(started != 0 ? SOYBEAN_MPI(MPI_Query_thread)(&provided)
                         : SOYBEAN_MPI(MPI_Init_thread)(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided),
            "MPI_Init_thread");
  if (provided < MPI_THREAD_SERIALIZED && started != 0)
    throw InputError("this program must start MPI with MPI_THREAD_SERIALIZED or more, or leave that to SoyBean");
  if (provided < MPI_THREAD_SERIALIZED)
    throw InputError("{} was built without MPI_THREAD_SERIALIZED; use another MPI", mpi_library());
  SOYBEAN_MPI(MPI_Comm_set_errhandler)(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
  int number = 0;
  int size = 0;
  check_mpi(SOYBEAN_MPI(MPI_Comm_rank)(MPI_COMM_WORLD, &number), "MPI_Comm_rank");
  check_mpi(SOYBEAN_MPI(MPI_Comm_size)(MPI_COMM_WORLD, &size), "MPI_Comm_size");
  if (size == 1 && launched > 1) {
    throw InputError(
        "the launcher started {} ranks, but {} sees one. Use that library's own mpirun, or srun --mpi=pmix.", *launched,
        mpi_library());
  }
  const std::vector<Job::Member> members = find_members(size);
  const auto own =
      std::find_if(members.begin(), members.end(), [&](const Job::Member& member) { return member.number == number; });
  return std::make_shared<MpiJob>(static_cast<int>(own - members.begin()), members, started == 0);
}

std::string mpi_library() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  try {
    SOYBEAN_MPI(MPI_Get_library_version)(text.data(), &length);
  } catch (const InputError&) {
    return fmt::format("missing ({})", SOYBEAN_MPI_FILE);
  }
  std::string line = text.data();
  line.resize(std::min(line.size(), line.find_first_of(",\n")));
  std::replace(line.begin(), line.end(), '\t', ' ');
  return line;
}

}  // namespace soybean
