#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/runtime/executor.h"
#include "train/devices.h"
#include "train/model_graphs.h"
#include "train/results.h"

namespace soybean {

struct RunnerOptions {
  /// Whether each instruction is timed.
  bool timed = false;
  /// The most that a worker's arena may take.
  std::function<int64_t(int worker)> memory_limit = {};
};

/// Runs whole steps, of any mode and size, as passes on an executor. All its programs are lowered from one plan. With
/// several ranks, each makes the same calls.
class Runner {
 public:
  struct StepKind {
    Mode mode = Mode::Training;
    int64_t samples = 1;
    int variant = 0;
  };
  struct Finished : StepOutput {
    /// Whether any rank asked to stop.
    bool stop = false;
    /// How long the workers spent loading their inputs.
    double feed_seconds = 0;
    /// For a loss that is a mean over the labels that are not ignored, how many those were.
    int64_t counted_labels = 0;
  };
  /// How far training has come.
  struct Counts {
    int64_t steps = 0;
    int64_t microbatches = 0;
  };

  /// `graphs` must outlive it, and follow `plan` by the time of its first use. Nothing is allocated yet.
  Runner(const ModelGraphs& graphs, Plan plan, BackendFactory make_backend, RunnerOptions options = {});

  /// Makes the programs of these steps, unless it has them. The arena is static, so new ones need a new executor, and
  /// the parameters and state move to that by way of the host. Ask for all at once where they are known. No step may be
  /// unfinished. After an InputError, nothing is lost.
  void prepare(const std::vector<StepKind>& kinds);
  /// Drops the programs of a variant, other than 0, when the executor is next made.
  void forget(int variant);
  /// Frees the devices until they are next needed, and keeps their parameters and state on the host.
  void park();
  /// With no programs yet, it prepares the planned step.
  Executor& executor();
  const ModelGraphs& graphs() const { return graphs_; }

  /// The samples of a prepared step whose `input` this rank's workers read any part of, and all between those.
  Range samples_read(StepKind kind, const std::string& input);
  /// Whether a prepared step can start beside those that are unfinished.
  bool can_start(StepKind kind);
  /// `feed` is not used after this returns.
  void start(StepKind kind, const StepState& state, const Feed& feed);
  /// Waits for the oldest unfinished step. `asks_to_stop` is as an Executor takes it.
  Finished finish(FunctionRef<bool()> asks_to_stop = [] { return false; });

  Counts counts;
  /// Gets each program of training as it finishes, with its step.
  std::function<void(int64_t, const StepResult&)> on_pass;

 private:
  /// Those that one program runs: one, or all of a step's in a pipeline.
  using Passes = std::vector<Microbatch>;

  struct UnderWay {
    int64_t step = 0;
    int64_t samples = 0;
    std::vector<Passes> programs;
    size_t finished = 0;
    Finished output = {};
  };

  std::vector<Passes> programs_for(StepKind kind) const;
  int program_of(const Passes& passes) const;
  void make_executor(const std::vector<Passes>& wanted);
  void finish_program(FunctionRef<bool()> asks_to_stop);

  const ModelGraphs& graphs_;
  Plan plan_;
  BackendFactory make_backend_;
  RunnerOptions options_;
  /// What each of the executor's programs is for.
  std::vector<Passes> programs_;
  std::unique_ptr<Executor> executor_;
  std::optional<Executor::Snapshot> parked_;
  std::deque<UnderWay> under_way_;
};

}  // namespace soybean
