#include "engine/runtime/cuda_backend.h"
#include "tests/support/backend_under_test.h"

namespace soybean {

// Workers share the first real GPU: starting NCCL hundreds of times would take too long, so scripts/gpu-check tries
// that with `soybean verify`.
std::unique_ptr<Backend> make_backend_under_test(int workers) {
  return make_cuda_backend(std::vector<int>(workers, 0), {Precision::Fp32, true});
}

std::vector<int> worker_counts_under_test() { return {1, 2, 3, 4}; }

}  // namespace soybean
