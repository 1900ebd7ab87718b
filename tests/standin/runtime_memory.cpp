// The CUDA runtime's allocations, fills and copies.

#include <cstring>

#include "tests/standin/schedule.h"

using namespace soybean::standin;

namespace {

cudaError_t allocate_into(void** pointer, size_t bytes, int device) {
  require_no_ban();
  require(pointer != nullptr, Fault::Value, "the place for the result is null");
  if (device != kHost && bytes > free_bytes(device)) return cudaErrorMemoryAllocation;
  *pointer = bytes > 0 ? allocate(bytes, device) : nullptr;
  return bytes > 0 && !*pointer ? cudaErrorMemoryAllocation : cudaSuccess;
}

cudaError_t release_unless_null(void* pointer, bool pinned) {
  if (!pointer) return cudaSuccess;
  require_no_ban();
  release(pointer, pinned);
  return cudaSuccess;
}

int device_of(const std::shared_ptr<Allocation>& allocation) { return allocation ? allocation->device : kHost; }

cudaMemcpyKind direction(int from, int to) {
  if (from == kHost) return to == kHost ? cudaMemcpyHostToHost : cudaMemcpyHostToDevice;
  return to == kHost ? cudaMemcpyDeviceToHost : cudaMemcpyDeviceToDevice;
}

/// Between GPUs that cannot be peers, CUDA stages a copy through the host. GPUs that can must have been made peers.
bool is_staged(int device, int from, int to) {
  return !machine().settings.peer_access && from != kHost && to != kHost && (from == device || to == device);
}

void copy(void* target, const void* source, size_t bytes, cudaMemcpyKind kind, const std::shared_ptr<Stream>& stream) {
  const auto to = locate({target, bytes}, "the target");
  const auto from = locate({source, bytes}, "the source");
  const cudaMemcpyKind actual = direction(device_of(from), device_of(to));
  require(kind == cudaMemcpyDefault || kind == actual, Fault::Value, "the kind does not match the pointers");
  require(!overlap({target, bytes}, {source, bytes}), Fault::Value, "the source and the target overlap");
  if (!is_staged(stream->device, device_of(from), device_of(to))) {
    if (device_of(to) != kHost) locate_on(stream->device, {target, bytes}, "the target");
    if (device_of(from) != kHost) locate_on(stream->device, {source, bytes}, "the source");
  }

  Work work{.run = [=] { std::memcpy(target, source, bytes); }};
  if (to) work.uses.push_back(to);
  if (from) work.uses.push_back(from);
  if (!from) {
    require(!host_thread().capture, Fault::Usage, "a graph may not copy pageable memory");
    // Pageable memory is staged before the call returns.
    const auto* first = static_cast<const char*>(source);
    work.run = [=, staged = std::vector<char>(first, first + bytes)] { std::memcpy(target, staged.data(), bytes); };
  }
  if (actual == cudaMemcpyHostToDevice) machine().counts.uploaded_bytes += static_cast<int64_t>(bytes);
  const Mark done = enqueue(stream, std::move(work));

  // A copy within the host is synchronous. One with pageable memory "might be", so neither case can be relied on.
  if (to && from && actual != cudaMemcpyHostToHost) return;
  note_host_synchronisation();
  if (actual == cudaMemcpyHostToHost || one_in(2)) block_until(done);
}

}  // namespace

extern "C" {

cudaError_t cudaMemGetInfo(size_t* available, size_t* total) {
  return runtime_call("cudaMemGetInfo", [&] {
    if (available) *available = free_bytes(host_thread().device) - machine().nccl_memory[host_thread().device];
    if (total) *total = machine().settings.memory_bytes;
    return cudaSuccess;
  });
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  return runtime_call("cudaMalloc", [&] { return allocate_into(pointer, bytes, host_thread().device); });
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned int flags) {
  return runtime_call("cudaHostAlloc", [&] {
    constexpr unsigned kKnown = cudaHostAllocPortable | cudaHostAllocMapped | cudaHostAllocWriteCombined;
    require((flags & ~kKnown) == 0, Fault::Value, "unknown flags ", flags);
    return allocate_into(pointer, bytes, kHost);
  });
}

cudaError_t cudaFree(void* pointer) {
  return runtime_call("cudaFree", [&] { return release_unless_null(pointer, false); });
}

cudaError_t cudaFreeHost(void* pointer) {
  return runtime_call("cudaFreeHost", [&] { return release_unless_null(pointer, true); });
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t bytes, cudaStream_t handle) {
  return runtime_call("cudaMemsetAsync", [&] {
    const auto stream = open_stream(handle);
    if (bytes == 0) return cudaSuccess;
    const Uses uses = {locate_on(stream->device, {target, bytes}, "the target")};
    enqueue(stream, {.run = [=] { std::memset(target, value, bytes); }, .uses = uses});
    return cudaSuccess;
  });
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind kind, cudaStream_t handle) {
  return runtime_call("cudaMemcpyAsync", [&] {
    const auto stream = open_stream(handle);
    if (bytes > 0) copy(target, source, bytes, kind, stream);
    return cudaSuccess;
  });
}

cudaError_t cudaMemcpyPeerAsync(void* target, int to, const void* source, int from, size_t bytes, cudaStream_t handle) {
  return runtime_call("cudaMemcpyPeerAsync", [&] {
    const auto stream = open_stream(handle);
    const Uses uses = {locate({target, bytes}, "the target"), locate({source, bytes}, "the source")};
    require(device_of(uses[0]) == to && device_of(uses[1]) == from, Fault::Value, "a GPU does not match its pointer");
    enqueue(stream, {.run = [=] { std::memcpy(target, source, bytes); }, .uses = uses});
    return cudaSuccess;
  });
}

}  // extern "C"
