#include "engine/core/parallel.h"

#ifdef _OPENMP
#include <omp.h>
#endif

#include "engine/core/team.h"

namespace soybean {
namespace {

thread_local bool is_in_loop = false;

}  // namespace

#ifdef _OPENMP
// oneDNN reads the count from there.
void set_thread_count(int threads) { omp_set_num_threads(threads); }
int thread_count() { return is_in_loop || omp_in_parallel() != 0 ? 1 : omp_get_max_threads(); }
#else
static thread_local int own_thread_count = 1;
void set_thread_count(int threads) { own_thread_count = threads; }
int thread_count() { return is_in_loop ? 1 : own_thread_count; }
#endif

void parallel_run(int threads, FunctionRef<void(int)> body) {
  const int size = std::min(threads, thread_count());
  if (size <= 1) {
    for (int i = 0; i < threads; ++i) body(i);
    return;
  }
  thread_local Team team;
  team.run(size, [&](int member) {
    is_in_loop = true;
    for (int i = member; i < threads; i += size) body(i);
    is_in_loop = false;
  });
}

void on_every_thread(FunctionRef<void()> body) {
  parallel_run(thread_count(), [&](int) { body(); });
#ifdef _OPENMP
#pragma omp parallel
  body();
#endif
}

void parallel_for(int64_t count, int64_t work, FunctionRef<void(Range)> body) {
  constexpr int64_t kWorkPerThread = 1 << 14;
  if (count <= 0) return;
  const auto threads =
      static_cast<int>(std::clamp<int64_t>(std::min(count, count * work / kWorkPerThread), 1, thread_count()));
  parallel_run(threads, [&](int i) { body(Range{0, count}.part(i, threads)); });
}

}  // namespace soybean
