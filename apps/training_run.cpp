#include "apps/training_run.h"

#include <cmath>

#include "apps/commands.h"
#include "apps/json_output.h"
#include "apps/progress.h"
#include "apps/stop_signals.h"
#include "apps/trace.h"
#include "engine/core/log.h"

namespace soybean {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ResumePoint, step, seed, shuffle, evaluated, has_weights, has_checkpoint, classes)

ResumePoint find_resume_point(const Options& options, const RunFolder& folder) {
  ResumePoint point{.step = folder.logged().step,
                    .seed = options.seed,
                    .shuffle = !options.no_shuffle,
                    .has_weights = folder.logged().step > 0};
  if (const std::optional<Checkpoint>& checkpoint = folder.checkpoint()) {
    point = {.step = checkpoint->step(),
             .seed = options.seed_given ? options.seed : checkpoint->run().seed,
             .shuffle = point.shuffle && checkpoint->run().shuffle,
             .evaluated = folder.logged().evaluation.has_value(),
             .has_weights = std::filesystem::exists(folder.weights_path()),
             .has_checkpoint = true,
             .classes = checkpoint->run().classes};
  } else if (point.has_weights) {
    point.classes = SafetensorsFile(folder.weights_path()).names("classes");
  }
  return nlohmann::json::parse(
      options.job->all_gather(json_line(nlohmann::json(point)), "finding the checkpoint").front());
}

void restore(const RunFolder& folder, const RunIdentity& run, Executor& executor) {
  for (const auto& [name, shape] : run.shapes) {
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
  int64_t saved = settings.done;
  hooks.checkpoint = [&](int64_t step) {
    folder.save(run, step, executor);
    saved = step;
  };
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
  const auto say_how_to_resume = [&] {
    progress.end_line();
    log_info(fmt::format("Stopped after step {}, with a checkpoint. To go on, run this again with --out {} --resume.",
                         summary.steps, folder.path().string()));
  };
  try {
    if ((!owes_evaluation || hooks.after_epoch(settings.done)) &&
        train(executor, runner.training, *data.train, settings, hooks))
      return;
  } catch (const InputError&) {
    if (saved > 0 && saved == summary.steps) say_how_to_resume();
    throw;
  }
  say_how_to_resume();
  throw Stopped();
}

}  // namespace soybean
