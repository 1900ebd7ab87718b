#pragma once

// The state behind every entry point, and the way they reject a call. Apart from `enter` and `runtime_call`, which
// take the machine's lock, everything in the stand-in's private headers expects it to be held.

#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <set>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "tests/standin/standin.h"

namespace soybean::standin {

struct Allocation;
struct Capture;
struct Stream;

/// What a handle names.
struct Object {
  virtual ~Object() = default;
};

struct Machine {
  Settings settings;
  Counts counts;
  std::vector<std::string> violations;
  std::mt19937_64 random;
  std::map<const void*, std::shared_ptr<Object>> objects;
  std::map<uintptr_t, std::shared_ptr<Allocation>> allocations;  ///< by address, with the recently freed
  std::vector<uintptr_t> freed;                                  ///< oldest first
  std::vector<std::shared_ptr<Stream>> streams;                  ///< with destroyed ones that still have work
  std::map<int, int64_t> nccl_memory;                            ///< by GPU
  std::set<std::pair<int, int>> peers;                           ///< (a GPU, a GPU whose memory it may use)
};

struct HostThread {
  int device = 0;
  cudaError_t last_error = cudaSuccess;
  std::shared_ptr<Capture> capture;
};

Machine& machine();
HostThread& host_thread();
std::mutex& machine_mutex();
/// Signalled when work that was waiting for an NCCL call may go on.
std::condition_variable_any& unblocked();

/// True once in `n` times.
bool one_in(int n);

template <typename... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

/// Each library has its own error code for each of these.
enum class Fault { Value, Handle, Usage, Unsupported };

struct Rejection {
  Fault fault;
  std::string reason;
};

template <typename... Parts>
void require(bool condition, Fault fault, const Parts&... reason) {
  if (!condition) throw Rejection{fault, text(reason...)};
}

/// Runs the body of the entry point `name` under the lock. A `Rejection` becomes a violation and `code_of(it)`.
template <typename CodeOf, typename Body>
auto enter(const char* name, CodeOf code_of, Body body) -> decltype(body()) {
  const std::lock_guard lock(machine_mutex());
  try {
    return body();
  } catch (const Rejection& rejection) {
    machine().violations.push_back(text(name, ": ", rejection.reason));
    return code_of(rejection);
  }
}

/// `enter` for the runtime: it needs a driver and a GPU, and keeps the error for cudaGetLastError.
cudaError_t runtime_call(const char* name, const std::function<cudaError_t()>& body);

bool has_gpu();
void require_no_ban();
void require_current_device(int device, const char* what);
void note_host_synchronisation();

/// Handles are never reused, so a stale one is always noticed.
void* add_object(std::shared_ptr<Object> object);

template <typename Handle>
void create(Handle* handle, std::shared_ptr<Object> object) {
  require(handle != nullptr, Fault::Value, "the place for the result is null");
  *handle = static_cast<Handle>(add_object(std::move(object)));
}

template <typename Type>
std::shared_ptr<Type> lookup(const void* handle) {
  require(handle != nullptr, Fault::Handle, "the null ", Type::kName, " is not allowed");
  const auto found = machine().objects.find(handle);
  auto object = found == machine().objects.end() ? nullptr : std::dynamic_pointer_cast<Type>(found->second);
  require(object != nullptr, Fault::Handle, handle, " is not a live ", Type::kName);
  return object;
}

template <typename Type>
void destroy(const void* handle) {
  lookup<Type>(handle);
  machine().objects.erase(handle);
}

}  // namespace soybean::standin
