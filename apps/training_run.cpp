#include "apps/training_run.h"

#include <cmath>

#include "apps/commands.h"
#include "apps/json_output.h"
#include "apps/log.h"
#include "apps/progress.h"
#include "apps/stop_signals.h"
#include "apps/trace.h"

namespace soybean {

ResumePoint find_resume_point(const Options& options, const RunFolder& folder) {
  Json point = {folder.logged().step,     options.seed, !options.no_shuffle, false,
                folder.logged().step > 0, false,        Json::array()};
  if (const std::optional<Checkpoint>& checkpoint = folder.checkpoint()) {
    point = {checkpoint->step(),
             options.seed_given ? options.seed : checkpoint->run().seed,
             !options.no_shuffle && checkpoint->run().shuffle,
             folder.logged().evaluation.has_value(),
             std::filesystem::exists(folder.weights_path()),
             true,
             checkpoint->run().classes};
  }
  point = Json::parse(options.job->all_gather(json_line(point), "finding the checkpoint").front());
  return {point[0], point[1], point[2], point[3], point[4], point[5], point[6]};
}

void restore(const RunFolder& folder, Executor& executor) {
  for (const auto& [name, shape] : executor.persistent_shapes()) {
    executor.write_from_leader(name, folder.checkpoint() ? folder.checkpoint()->read(name) : HostTensor());
  }
}

void train_and_record(const Options& options, Runner& runner, const DataParts& data, const TrainSettings& settings,
                      const RunIdentity& run, bool evaluated, RunFolder& folder, RunSummary& summary) {
  Executor& executor = *runner.executor;
  Progress progress(settings.steps);
  TrainHooks hooks;
  if (options.trace && options.job->leads()) {
    hooks.with_result = [trace = Trace(*options.trace, settings.steps - settings.done), &settings](
                            int64_t step, const StepResult& result) mutable { trace(step - settings.done, result); };
  }
  hooks.after_step = [&](const StepRecord& record) {
    folder.record(record);
    if (options.job->leads()) progress.update(record);
    summary.steps = record.step;
    summary.loss = record.loss;
    summary.samples += record.samples;
    summary.seconds += record.seconds;
  };
  hooks.should_stop = stop_requested;
  hooks.checkpoint = [&](int64_t step) { folder.save(run, step, executor); };
  hooks.after_epoch = [&](int64_t step) {
    if (!data.held_out) return true;
    const std::optional<Evaluation> scores = evaluate(executor, runner.evaluation, *data.held_out,
                                                      {settings.batch, settings.loader_threads, stop_requested});
    if (!scores) return false;
    if (!std::isfinite(scores->loss)) {
      throw RunError(
          "the held-out loss became NaN or infinite after step {}. Lower --lr, and check the held-out data for NaN.",
          step);
    }
    summary.evaluation = scores;
    folder.record(step, *scores);
    progress.end_line();
    log_info(fmt::format("held out after step {}: loss {:.4f}  accuracy {:.2f}%  top-5 {:.2f}%", step, scores->loss,
                         100 * scores->accuracy, 100 * scores->top5));
    return true;
  };

  // A checkpoint comes before its evaluation, so the earlier process may have stopped between them.
  const bool owes_evaluation =
      settings.done > 0 && !evaluated &&
      (settings.done >= settings.steps || settings.done % steps_per_epoch(*data.train, settings.batch) == 0);
  if ((!owes_evaluation || hooks.after_epoch(settings.done)) &&
      train(executor, runner.training, *data.train, settings, hooks))
    return;
  progress.end_line();
  log_info(fmt::format("Stopped after step {}, with a checkpoint. To go on, run this again with --out {} --resume.",
                       summary.steps, folder.path().string()));
  throw Stopped();
}

}  // namespace soybean
