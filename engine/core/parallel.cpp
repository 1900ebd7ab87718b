#include "engine/core/parallel.h"

#ifdef _OPENMP
#include <omp.h>
#endif

#include "engine/core/team.h"

namespace soybean {
namespace {

thread_local bool is_in_loop = false;
/// Whether the calling thread's last loop went from its end to its start.
thread_local bool went_back = false;

int threads_for(int64_t count, int64_t work) {
  constexpr int64_t kWorkPerThread = 1 << 14;
  return static_cast<int>(std::clamp<int64_t>(std::min(count, count * work / kWorkPerThread), 1, thread_count()));
}

}  // namespace

#ifdef _OPENMP
// oneDNN reads its thread count from OpenMP.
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
  went_back = false;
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
  if (count <= 0) return;
  const int threads = threads_for(count, work);
  parallel_run(threads, [&](int i) { body(Range{0, count}.part(i, threads)); });
}

void parallel_run_balanced(int threads, int64_t count, int64_t work, FunctionRef<void(int, Range)> body) {
  constexpr int64_t kWorkPerChunk = 1 << 15;
  constexpr int64_t kMostChunks = 32;
  if (count <= 0) return;
  if (threads == 1) return body(0, {0, count});
  const int64_t chunks = std::clamp<int64_t>(std::min(count, count * work / kWorkPerChunk) / threads, 1, kMostChunks);
  struct alignas(64) Taken {
    std::atomic<int64_t> chunks;
  };
  thread_local std::deque<Taken> kept;
  std::deque<Taken>& taken = kept;
  taken.resize(std::max<size_t>(taken.size(), threads));
  for (Taken& own : taken) own.chunks.store(0, std::memory_order_relaxed);
  // What the loop before has touched last is still cached, so a long one starts there.
  const bool goes_back = chunks == kMostChunks && !went_back;
  parallel_run(threads, [&](int thread) {
    constexpr int kMostHelped = 3;
    for (int turn = 0; turn < std::min(threads, kMostHelped + 1); ++turn) {
      const int owner = (thread + turn) % threads;
      for (int64_t chunk = taken[owner].chunks++; chunk < chunks; chunk = taken[owner].chunks++) {
        const Range part = Range{0, count}.part(owner, threads).part(goes_back ? chunks - 1 - chunk : chunk, chunks);
        if (!part.empty()) body(thread, part);
      }
    }
  });
  went_back = goes_back;
}

void parallel_for_balanced(int64_t count, int64_t work, FunctionRef<void(Range)> body) {
  parallel_run_balanced(threads_for(count, work), count, work, [&](int /*thread*/, Range part) { body(part); });
}

}  // namespace soybean
