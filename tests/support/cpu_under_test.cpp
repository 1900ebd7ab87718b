#include "tests/support/backend_under_test.h"

namespace soybean {

// A lone worker gets three threads, so that loops are shared unevenly whatever the machine.
std::unique_ptr<Backend> make_backend_under_test(int workers) {
  return make_cpu_backend(workers, workers == 1 ? 3 : 1);
}

std::vector<int> worker_counts_under_test() { return {1, 2, 3, 4, 6, 7, 8}; }

}  // namespace soybean
