#include "tests/standin/machine.h"

#include "tests/standin/memory.h"
#include "tests/standin/schedule.h"

namespace soybean::standin {
namespace {

uint64_t resets = 0;
thread_local int bans = 0;

int64_t live_objects() { return std::ssize(machine().objects) + live_allocations(); }

cudaError_t runtime_code(const Rejection& rejection) {
  switch (rejection.fault) {
    case Fault::Value:
      return cudaErrorInvalidValue;
    case Fault::Handle:
      return cudaErrorInvalidResourceHandle;
    case Fault::Usage:
      return cudaErrorNotPermitted;
    case Fault::Unsupported:
      break;
  }
  return cudaErrorNotSupported;
}

}  // namespace

// These three are never destroyed, so that a static object may still free its memory at exit.
Machine& machine() {
  static auto* const instance = new Machine;
  return *instance;
}

std::mutex& machine_mutex() {
  static auto* const instance = new std::mutex;
  return *instance;
}

std::condition_variable_any& unblocked() {
  static auto* const instance = new std::condition_variable_any;
  return *instance;
}

HostThread& host_thread() {
  thread_local HostThread state;
  thread_local uint64_t resets_seen = 0;
  if (std::exchange(resets_seen, resets) != resets) state = {};
  return state;
}

bool one_in(int n) { return machine().random() % n == 0; }

cudaError_t runtime_call(const char* name, const std::function<cudaError_t()>& body) {
  const auto remember = [](cudaError_t error) {
    if (error != cudaSuccess && error != cudaErrorNotReady) host_thread().last_error = error;
    return error;
  };
  const auto code_of = [&](const Rejection& rejection) { return remember(runtime_code(rejection)); };
  return enter(name, code_of, [&] {
    if (has_gpu()) return remember(body());
    return remember(machine().settings.driver ? cudaErrorNoDevice : cudaErrorInsufficientDriver);
  });
}

bool has_gpu() { return machine().settings.driver && machine().settings.gpus > 0; }

void require_no_ban() {
  require(bans == 0, Fault::Usage, "not allowed under an AllocationBan");
  require(!host_thread().capture, Fault::Usage, "not allowed during a capture");
}

void require_current_device(int device, const char* what) {
  const int current = host_thread().device;
  require(device == current, Fault::Handle, "the ", what, " belongs to GPU ", device, ", but the current device is ",
          current);
}

void note_host_synchronisation() { machine().counts.host_synchronisations += bans > 0; }

void* add_object(std::shared_ptr<Object> object) {
  // Small values are taken: cudaStreamLegacy is 1 and cudaStreamPerThread is 2.
  static uintptr_t last = 0x1000;
  void* const handle = reinterpret_cast<void*>(last += 16);  // NOLINT(performance-no-int-to-ptr): never dereferenced
  machine().objects.emplace(handle, std::move(object));
  return handle;
}

void reset(const Settings& settings) {
  const std::lock_guard lock(machine_mutex());
  const int64_t leaked = live_objects();
  // Work and streams may own each other.
  for (const auto& stream : machine().streams) stream->queue.clear();
  machine() = Machine();
  machine().settings = settings;
  machine().random.seed(settings.seed);
  ++resets;
  if (leaked > 0) machine().violations.push_back(text("reset: ", leaked, " objects were still alive"));
}

std::vector<std::string> take_violations() {
  const std::lock_guard lock(machine_mutex());
  return std::exchange(machine().violations, {});
}

bool is_idle(const std::string& body) {
  const std::lock_guard lock(machine_mutex());
  const std::string& idle = machine().settings.idle_kernel;
  return !idle.empty() && body.find(idle) != std::string::npos;
}

Counts counts() {
  const std::lock_guard lock(machine_mutex());
  Counts result = machine().counts;
  result.live_objects = live_objects();
  return result;
}

AllocationBan::AllocationBan() { ++bans; }
AllocationBan::~AllocationBan() { --bans; }

}  // namespace soybean::standin
