// The CUDA runtime's devices, versions and errors.

#include <array>
#include <cstdio>

#include "tests/standin/machine.h"

using namespace soybean::standin;

namespace {

struct ErrorText {
  cudaError_t error;
  const char* name;
  const char* description;
};

constexpr auto kErrorTexts = std::to_array<ErrorText>({
    {cudaSuccess, "cudaSuccess", "no error"},
    {cudaErrorInvalidValue, "cudaErrorInvalidValue", "invalid argument"},
    {cudaErrorMemoryAllocation, "cudaErrorMemoryAllocation", "out of memory"},
    {cudaErrorInsufficientDriver, "cudaErrorInsufficientDriver",
     "CUDA driver version is insufficient for CUDA runtime version"},
    {cudaErrorNoDevice, "cudaErrorNoDevice", "no CUDA-capable device is detected"},
    {cudaErrorInvalidDevice, "cudaErrorInvalidDevice", "invalid device ordinal"},
    {cudaErrorInvalidResourceHandle, "cudaErrorInvalidResourceHandle", "invalid resource handle"},
    {cudaErrorNotReady, "cudaErrorNotReady", "device not ready"},
    {cudaErrorPeerAccessAlreadyEnabled, "cudaErrorPeerAccessAlreadyEnabled", "peer access is already enabled"},
    {cudaErrorNotPermitted, "cudaErrorNotPermitted", "operation not permitted"},
    {cudaErrorNotSupported, "cudaErrorNotSupported", "operation not supported"},
});

ErrorText error_text(cudaError_t error) {
  for (const ErrorText& entry : kErrorTexts) {
    if (entry.error == error) return entry;
  }
  return {error, "unrecognized error code", "unrecognized error code"};
}

bool device_exists(int device) { return device >= 0 && device < machine().settings.gpus; }
bool can_access(int device, int peer) { return machine().settings.peer_access && device != peer; }

cudaError_t invalid_device(const char* name, const std::string& reason) {
  machine().violations.push_back(text(name, ": ", reason));
  return cudaErrorInvalidDevice;
}

cudaError_t no_such_device(const char* name, int device) {
  return invalid_device(name, text("there is no GPU ", device));
}

template <typename Value>
cudaError_t answer(Value* place, const Value& value) {
  require(place != nullptr, Fault::Value, "the place for the result is null");
  *place = value;
  return cudaSuccess;
}

cudaError_t invalid_value(const Rejection&) { return cudaErrorInvalidValue; }

}  // namespace

extern "C" {

cudaError_t cudaGetDeviceCount(int* count) {
  return runtime_call("cudaGetDeviceCount", [&] { return answer(count, machine().settings.gpus); });
}

cudaError_t cudaGetDevice(int* device) {
  return runtime_call("cudaGetDevice", [&] { return answer(device, host_thread().device); });
}

cudaError_t cudaSetDevice(int device) {
  return runtime_call("cudaSetDevice", [&] {
    if (!device_exists(device)) return no_such_device("cudaSetDevice", device);
    host_thread().device = device;
    return cudaSuccess;
  });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  return runtime_call("cudaGetDeviceProperties", [&] {
    if (!device_exists(device)) return no_such_device("cudaGetDeviceProperties", device);
    cudaDeviceProp result{};
    std::snprintf(result.name, sizeof result.name, "%s", machine().settings.name.c_str());
    result.totalGlobalMem = machine().settings.memory_bytes;
    result.major = machine().settings.compute_capability / 10;
    result.uuid.bytes[0] = static_cast<char>(device);
    result.minor = machine().settings.compute_capability % 10;
    result.multiProcessorCount = 132;
    return answer(properties, result);
  });
}

cudaError_t cudaDriverGetVersion(int* version) {
  return enter("cudaDriverGetVersion", invalid_value,
               [&] { return answer(version, machine().settings.driver ? CUDART_VERSION : 0); });
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  return enter("cudaRuntimeGetVersion", invalid_value, [&] { return answer(version, CUDART_VERSION); });
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  return runtime_call("cudaDeviceCanAccessPeer", [&] {
    for (const int each : {device, peer}) {
      if (!device_exists(each)) return no_such_device("cudaDeviceCanAccessPeer", each);
    }
    return answer(can, can_access(device, peer) ? 1 : 0);
  });
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned int flags) {
  return runtime_call("cudaDeviceEnablePeerAccess", [&] {
    require(flags == 0, Fault::Value, "the flags must be 0");
    const int device = host_thread().device;
    if (!device_exists(peer) || !can_access(device, peer)) {
      return invalid_device("cudaDeviceEnablePeerAccess", text("GPU ", device, " cannot access GPU ", peer));
    }
    return machine().peers.insert({device, peer}).second ? cudaSuccess : cudaErrorPeerAccessAlreadyEnabled;
  });
}

cudaError_t cudaGetLastError() {
  const std::lock_guard lock(machine_mutex());
  return std::exchange(host_thread().last_error, cudaSuccess);
}

const char* cudaGetErrorName(cudaError_t error) { return error_text(error).name; }
const char* cudaGetErrorString(cudaError_t error) { return error_text(error).description; }

}  // extern "C"
