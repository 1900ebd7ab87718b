#pragma once

#include <vector>

#include "engine/comm/job.h"
#include "engine/core/host_tensor.h"
#include "engine/runtime/bound_instruction.h"

namespace soybean {

/// What a step leaves on the host for one worker.
struct StepOutcome {
  /// The tiles of the program's results, one after another.
  const float* results = nullptr;
  int64_t bytes_moved = 0;
  double feed_seconds = 0;
  /// One span per instruction, if they are timed.
  std::vector<Span> spans;
};

struct StepResult {
  /// The graph's results, in its order.
  std::vector<HostTensor> results;
  /// The bytes that the transport counted, over all workers.
  int64_t bytes_sent = 0;
  /// Whether any rank asked to stop when it finished this step.
  bool stop = false;
  /// The longest that a worker spent loading its inputs.
  double feed_seconds = 0;
  /// From a timed executor: when each worker ran each instruction of `program`, since the executor was made.
  std::vector<std::vector<Span>> spans;
  const Program* program = nullptr;
};

/// Puts the outcomes of all ranks' workers together. It allocates only for a step whose results are the largest yet.
class StepReports {
 public:
  explicit StepReports(int workers) : outcomes_(workers) {}

  /// The outcome must last until `combine`.
  void add(int worker, const StepOutcome& outcome) { outcomes_[worker] = &outcome; }
  /// Call it once every rank has added its own workers. The program must outlive the result's use.
  const StepResult& combine(const Program& program, bool timed, Job& job, bool stop);

 private:
  /// Each worker has a record of `stride_` numbers: these, its spans, and among several ranks the bytes of its results.
  enum Field { Bytes, FeedSeconds, Stop, Rest };

  void clear_result(const Program& program, bool timed);
  void share_records(Job& job, bool stop);

  /// Null for another rank's worker.
  std::vector<const StepOutcome*> outcomes_;
  int64_t stride_ = 0;
  std::vector<double> records_;
  std::vector<float> tiles_;
  StepResult result_;
  /// Results that an earlier step had, the first of them last.
  std::vector<HostTensor> spare_;
};

}  // namespace soybean
