#pragma once

#include "engine/core/box.h"
#include "engine/core/function_ref.h"

namespace soybean {

/// Sets how many threads the calling thread's loops and library calls use. New threads do not inherit it.
void set_thread_count(int threads);
/// The calling thread's thread count, which is 1 inside a loop of several threads.
int thread_count();

/// Runs `body(i)` for each i below `threads`, on as many of the calling thread's threads. `body` must not throw.
void parallel_run(int threads, FunctionRef<void(int)> body);

/// Runs `body` at least once on each thread that the calling thread's loops and library calls use.
void on_every_thread(FunctionRef<void()> body);

/// Shares 0 to count - 1 among the calling thread's threads, as consecutive ranges. `work` is about how many
/// elements one item touches: small loops stay on one thread.
void parallel_for(int64_t count, int64_t work, FunctionRef<void(Range)> body);

/// As `parallel_for`, with several ranges for each thread. A thread that has finished its own takes those that its
/// neighbours have not started, since cores are often unequal or shared. The ranges do not depend on who takes them.
void parallel_for_balanced(int64_t count, int64_t work, FunctionRef<void(Range)> body);
/// As `parallel_for_balanced` on `threads` threads, for a body that keeps something for each thread.
void parallel_run_balanced(int threads, int64_t count, int64_t work, FunctionRef<void(int thread, Range)> body);

}  // namespace soybean
