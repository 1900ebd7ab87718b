#include <cub/device/device_radix_sort.cuh>

#include "engine/device/cuda/cuda_stream.h"
#include "engine/device/cuda/launch.h"

namespace soybean {
namespace {

/// With no workspace, it only sets `bytes`.
void radix_sort(KeySort sort, const uint64_t* keys, uint64_t* sorted, void* workspace, size_t& bytes,
                cudaStream_t stream) {
  check_status(cub::DeviceRadixSort::SortKeys(workspace, bytes, keys, sorted, static_cast<int>(sort.count),
                                              sort.first_bit, sort.end_bit, stream),
               "CUB's radix sort");
}

}  // namespace

int64_t sort_workspace_bytes(KeySort sort) {
  size_t bytes = 0;
  radix_sort(sort, nullptr, nullptr, nullptr, bytes, nullptr);
  return static_cast<int64_t>(bytes);
}

void launch_sort(KeySort sort, const uint64_t* keys, uint64_t* sorted, std::span<std::byte> workspace, Stream& stream) {
  size_t bytes = workspace.size();
  radix_sort(sort, keys, sorted, workspace.data(), bytes, native_stream(stream));
}

}  // namespace soybean
