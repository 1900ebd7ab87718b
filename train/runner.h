#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "engine/runtime/executor.h"
#include "train/devices.h"
#include "train/model_graphs.h"
#include "train/results.h"

namespace soybean {

struct StepKind {
  Mode mode = Mode::Training;
  int64_t samples = 1;
  int variant = 0;
};

struct RunnerOptions {
  /// Whether each instruction is timed.
  bool timed = false;
  /// The most that a worker's arena may take.
  std::function<int64_t(int worker)> memory_limit = {};
  /// How much of that a worker is known to have for itself, as a GPU's has. Half of what its plan leaves of this may be
  /// used to save work (engine/program/keep.h).
  std::function<int64_t(int worker)> own_memory = {};
};

/// Runs whole steps, of any mode and size, as passes on one executor. All its programs are lowered from one plan. With
/// several ranks, each makes the same calls.
class Runner {
 public:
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

  /// While it lasts, `on_pass` is not called.
  class Unobserved {
   public:
    explicit Unobserved(Runner& runner) : runner_(runner), on_pass_(std::exchange(runner.on_pass, {})) {}
    Unobserved(const Unobserved&) = delete;
    Unobserved& operator=(const Unobserved&) = delete;
    ~Unobserved() { runner_.on_pass.swap(on_pass_); }

   private:
    Runner& runner_;
    std::function<void(int64_t, const StepResult&)> on_pass_;
  };

  /// `graphs` must outlive it, and follow `plan` by the time of its first use. Nothing is allocated yet.
  Runner(const ModelGraphs& graphs, Plan plan, BackendFactory make_backend, RunnerOptions options = {});

  /// Makes the programs of these steps, unless it has them. No step may be unfinished, here and in the next three.
  /// After an InputError, nothing is lost.
  void prepare(const std::vector<StepKind>& kinds);
  /// Drops the programs of a variant.
  void forget(int variant);
  /// Drops all programs and frees the devices' memory. The state waits on the host until a program needs it.
  void vacate();
  /// Goes on with other graphs and their plan. The state stays where it is, unless the plan tiles it otherwise.
  void follow(const ModelGraphs& graphs, Plan plan);
  /// With no programs yet, it prepares the planned step.
  Executor& executor();
  /// That of the executor, once there is one. It prepares nothing.
  StateStore& state() const;
  const ModelGraphs& graphs() const { return *graphs_; }
  /// That of a step's last pass, which has any updates.
  const Network& network_of(StepKind kind) const;

  /// The tensors of a prepared step that the state store lacks.
  std::vector<std::string> lacking(StepKind kind) const;
  /// Calls `visit(worker, input, box)` for each tile that this rank's workers are fed in a prepared step.
  void for_each_input(StepKind kind, FunctionRef<void(int, const std::string&, const Box&)> visit) const;
  /// The samples of a prepared step whose `input` this rank's workers read any part of, and all between those.
  Range samples_read(StepKind kind, const std::string& input) const;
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
  /// Those that one program runs: one, or in a pipeline all of a batch's.
  using Passes = std::vector<Microbatch>;

  /// How an evaluation takes its passes. Each needs less memory than the one before.
  enum class Pace { Pipelined, OneAtATime, SingleSamples };

  struct UnderWay {
    int64_t step = 0;
    int64_t samples = 0;
    std::vector<Passes> programs;
    size_t finished = 0;
    Finished output = {};
  };

  std::vector<Passes> programs_for(StepKind kind) const;
  /// Gives an evaluation that is not yet prepared its next pace. Returns false if it has none.
  bool slow_down(StepKind kind);
  void load(const std::vector<Passes>& wanted);
  void require_room(const std::vector<Program>& more) const;
  int load_with_spare_memory(std::vector<Program> more);
  /// Of the arena of a worker that had these programs too.
  int64_t bytes_with(const std::vector<Program>& more, int worker) const;
  void drop_programs(FunctionRef<bool(const Passes&)> is_dropped);
  void finish_program(FunctionRef<bool()> asks_to_stop);

  const ModelGraphs* graphs_;
  Plan plan_;
  BackendFactory make_backend_;
  RunnerOptions options_;
  /// The executor's number for each.
  std::map<Passes, int> programs_;
  /// For each evaluation that has lacked room, by the pass that would be all of it.
  std::map<Microbatch, Pace> paces_;
  std::unique_ptr<Executor> executor_;
  std::deque<UnderWay> under_way_;
};

}  // namespace soybean
