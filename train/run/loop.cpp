#include "train/run/loop.h"

#include <cmath>
#include <exception>
#include <utility>

#include "data/loader.h"
#include "engine/core/error.h"
#include "engine/core/stopwatch.h"
#include "train/checkpoint.h"
#include "train/run/batch_feed.h"

namespace soybean {
namespace {

/// Runs the batches of a sequence, with as many under way as the back end allows.
class BatchRunner {
 public:
  BatchRunner(Runner& runner, Mode mode, const BatchSequence& sequence, int loader_threads, LoaderMemory& memory,
              const std::function<bool()>& should_stop, const Loss& loss, bool resident = false)
      : runner_(runner),
        mode_(mode),
        sequence_(sequence),
        should_stop_(should_stop),
        rule_(*runner.graphs().planned().graph, mode == Mode::Prediction ? Loss() : loss),
        resident_(resident),
        next_(sequence.batches.begin),
        loader_(
            sequence, [this](int64_t samples) { return share_of(samples); }, loader_threads, memory) {
    // A held-out loss is one mean over all samples, whatever the batch.
    if (mode == Mode::Evaluation) rule_ = rule_.normalised(Batch(sequence.data, {}, 0), sequence.data.size());
  }

  /// The first batch that has not run.
  int64_t next() const { return next_; }

  /// Runs up to batch `end`, and leaves none unfinished. `take` gets each batch's number, its result and the wait for
  /// data since the one before. Returns false, perhaps earlier, if a rank asked to stop or cannot read a batch.
  bool run_to(int64_t end, FunctionRef<StepState(int64_t)> state_of,
              FunctionRef<void(int64_t, const Runner::Finished&, double)> take) {
    bool stop = false;
    double waited = 0;
    for (int64_t started = next_; next_ < (stop ? started : end);) {
      if (!stop && started < end && runner_.can_start({mode_, sequence_.samples_in(started)})) {
        const Stopwatch waiting;
        const BatchSource& batch = loader_.next();
        const BatchFeed feed(
            batch, mode_ == Mode::Training ? rule_.normalised(batch.batch(), sequence_.samples_in(started)) : rule_,
            resident_);
        waited += waiting.seconds();
        runner_.start({mode_, sequence_.samples_in(started)}, state_of(started), feed);
        ++started;
        continue;
      }
      const Runner::Finished result = runner_.finish([&] {
        if (stop || (should_stop_ && should_stop_())) return true;
        // Once any rank has started a batch, all must go through with it, so a bad one has to be found now.
        const Stopwatch waiting;
        if (started < end) fault_ = loader_.look_ahead();
        waited += waiting.seconds();
        return fault_ != nullptr;
      });
      stop = result.stop;
      take(next_++, result, std::exchange(waited, 0) + result.feed_seconds);
    }
    return !stop;
  }

  /// After a stop: if it was because a rank's data is bad, throws InputError on all of them.
  void report_fault() const {
    std::string own;
    try {
      if (fault_) std::rethrow_exception(fault_);
    } catch (const InputError& error) {
      own = error.what();
    }
    Job& job = runner_.executor().job();
    const std::vector<std::string> faults = job.all_gather(own, "stopping");
    for (int rank = 0; rank < job.size(); ++rank) {
      if (!faults[rank].empty())
        throw InputError("{}{}", rank == job.rank() ? "" : job.name(rank) + ": ", faults[rank]);
    }
  }

 private:
  /// The whole samples of which this rank's workers read any part.
  Box share_of(int64_t samples) const {
    const Graph& graph = *runner_.graphs().planned().graph;
    Box share(std::ranges::find(graph.tensors(), kSamplesInput, &TensorInfo::name)->shape);
    share[0] = runner_.samples_read({mode_, samples}, kSamplesInput);
    return share;
  }

  Runner& runner_;
  Mode mode_;
  BatchSequence sequence_;
  const std::function<bool()>& should_stop_;
  TargetRule rule_;
  bool resident_;
  int64_t next_;
  std::exception_ptr fault_;
  Loader loader_;
};

void require_finite_loss(double loss, const StepState& state) {
  if (std::isfinite(loss)) return;
  throw Diverged("the loss became {} at step {}, with a learning rate of {:.3g}. {}",
                 std::isnan(loss) ? "NaN" : "infinite", state.step, state.lr,
                 state.step == 1 ? "Check the data and the weights for NaN or huge values."
                                 : "Lower --lr or add warmup_steps, and check the data for NaN.");
}

/// Trains from step `done` to the end of its epoch or of the run, and moves `done` on.
bool train_epoch(Runner& runner, const Dataset& data, const TrainSettings& settings, const TrainHooks& hooks,
                 LoaderMemory& memory, int64_t& done) {
  Stopwatch stopwatch;
  const int64_t length = steps_per_epoch(data, settings.batch);
  const int64_t epoch = done / length + 1;
  const int64_t before = (epoch - 1) * length;
  const Random random(settings.seed);
  const bool shuffled = settings.shuffle && data.size() != Dataset::kEndless;
  const std::vector<int64_t> order = random.fork("order").fork(epoch).permutation(shuffled ? data.size() : 0);
  const BatchSequence sequence{data,
                               order,
                               settings.batch,
                               {done - before, std::min(length, settings.steps - before)},
                               random.fork("augmentation").fork(epoch),
                               runner.executor().backend().wants_levels()};

  const auto state_of = [&](int64_t i) {
    return StepState{settings.seed, before + i + 1,
                     settings.lr * settings.schedule.factor(before + i + 1, epoch, settings.horizon)};
  };
  const auto take = [&](int64_t i, const Runner::Finished& result, double wait) {
    const StepState state = state_of(i);
    require_finite_loss(result.loss, state);
    if (!std::isfinite(result.grad_norm.value_or(0))) {
      throw Diverged(
          "the gradients' norm became NaN or infinite at step {}. Lower --lr, and check the data for huge values.",
          state.step);
    }
    if (hooks.after_step)
      hooks.after_step({state.step, epoch, sequence.samples_in(i), result.loss, state.lr, stopwatch.lap(), wait,
                        result.bytes_sent, result.grad_norm});
  };
  BatchRunner batches(runner, Mode::Training, sequence, settings.loader_threads, memory, hooks.should_stop,
                      settings.loss, settings.resident);
  const int64_t every = settings.checkpoint_every > 0 ? settings.checkpoint_every : settings.steps;
  while (batches.next() < sequence.batches.end) {
    const bool goes_on =
        batches.run_to(std::min(round_up(done + 1, every) - before, sequence.batches.end), state_of, take);
    done = before + batches.next();
    if (hooks.checkpoint) hooks.checkpoint(done);
    if (!goes_on) {
      batches.report_fault();
      return false;
    }
    stopwatch.lap();
  }
  return true;
}

}  // namespace

std::vector<StepKind> steps_over(const Dataset& data, const ModelGraphs& graphs, Mode mode) {
  const int64_t batch = mode == Mode::Training ? graphs.recipe().batch : graphs.most_samples();
  std::vector<StepKind> kinds;
  if (data.size() >= batch) kinds.push_back({mode, batch});
  if (data.size() != Dataset::kEndless && data.size() % batch != 0) kinds.push_back({mode, data.size() % batch});
  return kinds;
}

int64_t steps_of_epochs(const Model& model, const Dataset& data) {
  return model.epochs * steps_per_epoch(data, model.recipe.batch);
}

TrainSettings train_settings(const Model& model, const Dataset& data, int64_t steps, uint64_t seed) {
  // Stopping early leaves the schedule as it is, so that the first steps are those of the whole run.
  const int64_t horizon = data.size() == Dataset::kEndless ? steps : std::max(steps, steps_of_epochs(model, data));
  TrainSettings settings{model.recipe.batch, steps, horizon, model.lr, model.schedule, seed};
  settings.loss = model.loss;
  return settings;
}

int64_t steps_per_epoch(const Dataset& data, int64_t batch) {
  return data.size() == Dataset::kEndless ? Dataset::kEndless : divide_up(data.size(), batch);
}

bool train(Runner& runner, const Dataset& data, const TrainSettings& settings, const TrainHooks& hooks) {
  runner.prepare(steps_over(data, runner.graphs(), Mode::Training));
  LoaderMemory memory;
  for (int64_t done = settings.done; done < settings.steps;) {
    if (!train_epoch(runner, data, settings, hooks, memory, done)) return false;
    if (hooks.after_epoch && !hooks.after_epoch(done)) return false;
  }
  return true;
}

bool score(Runner& runner, Mode mode, const Dataset& data, const ScoreSettings& settings,
           FunctionRef<void(int64_t, const Runner::Finished&)> take) {
  runner.prepare(steps_over(data, runner.graphs(), mode));
  const int64_t batch = runner.graphs().most_samples();
  const BatchSequence sequence{
      data, {}, batch, {0, steps_per_epoch(data, batch)}, {}, runner.executor().backend().wants_levels()};
  LoaderMemory memory;
  BatchRunner batches(runner, mode, sequence, settings.loader_threads, memory, settings.should_stop, settings.loss);
  const bool whole = batches.run_to(
      sequence.batches.end, [](int64_t) { return StepState(); },
      [&](int64_t i, const Runner::Finished& result, double) { take(i * batch, result); });
  if (!whole) batches.report_fault();
  return whole;
}

}  // namespace soybean
