#pragma once

// A strict test double for the CUDA runtime, cuBLAS, cuDNN and NCCL, on host memory. Link it in place of them.
//
// Nothing runs when it is enqueued. Work runs inside the calls that synchronise or query, on whichever thread made
// the call, in a seeded order that starves some streams and rushes others. Any thread may call anything.

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace soybean::standin {

struct Settings {
  int gpus = 8;
  int64_t memory_bytes = int64_t{1} << 30;  ///< of each GPU
  uint64_t seed = 0;
  bool driver = true;
  bool peer_access = true;
  int compute_capability = 80;
  int64_t nccl_memory_bytes = 0;  ///< what a new communicator takes of its GPU
  int nccl_version = 22809;
  std::string missing_library = {};  ///< the start of a file name that cannot be opened
  bool can_capture = true;
  /// What goes wrong: one of cuBLASLt's epilogues, the last row of every product, or NCCL's sums.
  enum class Flaw { None, IgnoresBias, LosesNan, SkewsProducts, DropsAddend } flaw = Flaw::None;
  /// Our kernels whose bodies have this in their names do nothing.
  std::string idle_kernel = {};
  /// cuDNN has no algorithm for more images than this.
  int most_images = INT32_MAX;
  /// Its clock moves on by this much whenever an event is recorded.
  float ms_per_event = 1;
  std::string name = "Stand-in A100-SXM4-80GB";
  int patience_ms = 60'000;  ///< a blocking call stuck for this long is a violation, instead of a hang
};

/// Starts a new machine. Anything still alive is dropped, and is the new machine's first violation.
void reset(const Settings& settings);

/// Every misuse since the last call. Failures that a correct program can meet (no driver, no memory, peer access
/// already enabled, the workspace size of an unsupported algorithm) are only returned as error codes.
std::vector<std::string> take_violations();

/// Stands for a kernel launch. `pointers` are the kernel's device pointers; null ones are ignored. `kernel` is run
/// and destroyed under the stand-in's lock, so it must not call the stand-in.
cudaError_t launch(cudaStream_t stream, std::function<void()> kernel, const std::vector<const void*>& pointers);

/// Whether the machine's `idle_kernel` is a part of this name.
bool is_idle(const std::string& body);

/// While one lives, its thread may not allocate or free device or pinned memory, or make streams, events, handles or
/// communicators.
class AllocationBan {
 public:
  AllocationBan();
  ~AllocationBan();
  AllocationBan(const AllocationBan&) = delete;
  AllocationBan& operator=(const AllocationBan&) = delete;
};

struct Counts {
  // An NCCL operation counts once, not once per rank, when its last rank has called it.
  int64_t all_reduces = 0;
  int64_t reduce_scatters = 0;
  int64_t all_gathers = 0;
  int64_t all_to_alls = 0;
  int64_t sends = 0;
  int64_t splits = 0;
  int64_t nccl_bytes = 0;  ///< what a ring sends, over all ranks; nothing for a send to oneself

  int64_t convolutions = 0;
  int64_t tf32_convolutions = 0;  ///< the math type allowed TF32; the arithmetic is never actually rounded
  int64_t nondeterministic_convolutions = 0;
  int64_t gemms = 0;
  int64_t tf32_gemms = 0;

  int64_t fused_gemms = 0;
  int64_t launches = 0;  ///< kernels, library calls, copies and fills, whether or not from a graph
  int64_t graph_launches = 0;
  int64_t uploaded_bytes = 0;
  int64_t nccl_threads = 0;           ///< one for each call or group on a communicator that does not block
  int64_t host_synchronisations = 0;  ///< blocking calls and pageable copies made under an AllocationBan
  int64_t live_objects = 0;           ///< allocations, streams, events, handles, descriptors and communicators
};

/// Since `reset`.
Counts counts();

}  // namespace soybean::standin
