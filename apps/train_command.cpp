#include <algorithm>

#include "apps/commands.h"
#include "apps/json_output.h"
#include "apps/progress.h"
#include "apps/stop_signals.h"
#include "engine/core/log.h"
#include "engine/core/text.h"
#include "train/planning.h"
#include "train/report/plan_report.h"
#include "train/run/run_files.h"
#include "train/run/training_run.h"
#include "train/trace.h"

namespace soybean {
namespace {

void log_data(const DataParts& data) {
  if (data.train->size() == Dataset::kEndless) return;
  log_info(fmt::format("Data: {}{}{}.",
                       data.row_length > 0
                           ? plural(data.train->size(), "row") + " of " + plural(data.row_length, "token")
                           : plural(data.train->size(), "sample"),
                       data.held_out ? fmt::format(", and {} held out for {}", format_count(data.held_out->size()),
                                                   data.is_test ? "testing" : "validation")
                                     : "",
                       data.classes.empty() ? "" : ". Classes: " + join_some(data.classes)));
}

void log_start(const Options& options, const TrainingRun& run, Session& session) {
  const Model& model = run.model();
  report_data(run.data());
  for (const std::string& warning : run.warnings()) log_warning(warning);
  log_data(run.data());
  log_info(fmt::format("{}: {} parameters, {}, on {}.", model.name,
                       format_count(session.graphs().planned().graph->parameter_count()), batch_in_words(model.recipe),
                       session.runner().executor().backend().description()));
  for (const std::string& line : plan_in_brief(session)) log_info(line);
  if (session.devices().count() > 1 && session.planning().is_assumed && !options.plan && options.strategy == "auto" &&
      options.objective == "time") {
    log_info(fmt::format("It assumes the topology '{}'; 'soybean profile' measures this machine's.",
                         session.planning().topology.name));
  }
  if (const std::optional<std::string> advice = advice_on_devices(session)) log_warning(*advice);
  if (session.ranks() > 1)
    log_info("To stop with a checkpoint, send SIGUSR1: launchers allow little time after other signals.");
  if (session.steps() > 0) log_info(fmt::format("Resuming after step {}.", session.steps()));
}

/// Returns false if a signal stopped it.
bool train_with_progress(const Options& options, TrainingRun& run, Session& session) {
  const TrainSettings& settings = run.settings();
  if (options.trace && options.job->leads()) session.runner().on_pass = Trace(*options.trace);
  Progress progress(settings.steps, RateUnit(run.model()));
  RunHooks hooks{.before_log = [&] { progress.end_line(); }, .should_stop = stop_requested};
  if (options.job->leads()) hooks.after_step = [&](const StepRecord& record) { progress.update(record); };
  return run.train(hooks);
}

void print_summary(const TrainingRun& run, bool json) {
  const RunSummary& summary = run.summary();
  const RunFolder& folder = run.folder();
  const double rate = summary.samples > 0 ? static_cast<double>(summary.samples) / summary.seconds : 0;
  const RateUnit unit(run.model());
  if (json) {
    Json result = {{"steps", summary.steps},        {"loss", summary.loss ? Json(*summary.loss) : Json()},
                   {"seconds", summary.seconds},    {"samples_per_second", rate},
                   {"out", folder.path().string()}, {"skipped_images", run.data().skipped.size()}};
    if (const auto& scores = summary.evaluation) {
      for (const auto& [key, score] : named_scores(*scores)) result[key] = score;
      result["val_samples"] = scores->samples;
    }
    if (run.model().is_language()) result["tokens_per_second"] = unit.of(rate);
    if (summary.best_step > 0) result["best_step"] = summary.best_step;
    if (run.model().patience > 0) result["stopped_early"] = summary.stopped_early;
    return print_json(result);
  }
  if (summary.samples == 0) {
    fmt::print("The run has finished its {} already.\n", plural(summary.steps, "step"));
  } else {
    fmt::print("Trained {} in {} at {:.1f} {}; the last loss was {:.4f}.\n",
               plural(summary.steps - summary.first_step, "step"), format_duration(summary.seconds), unit.of(rate),
               unit.name, *summary.loss);
  }
  if (const auto& scores = summary.evaluation) {
    fmt::print("{} {} on {}.\n", run.data().is_test ? "Test" : "Validation",
               scores->accuracy ? fmt::format("accuracy: {:.2f}%", 100 * *scores->accuracy)
                                : fmt::format("loss: {:.4g}", scores->loss),
               plural(scores->samples, "held-out sample"));
  }
  if (summary.stopped_early)
    fmt::print("It stopped early, after {} with no better score.\n", plural(run.model().patience, "epoch"));
  if (summary.best_step > 0)
    fmt::print("Best weights, after step {}: {}\n", summary.best_step, printable((folder.path() / kBestFile).string()));
  if (run.model().recipe.ema > 0)
    fmt::print("Averaged weights: {}\n", printable((folder.path() / kAverageFile).string()));
  fmt::print("Weights: {}\n", printable(folder.weights_path().string()));
}

}  // namespace

void run_train(const Options& options) {
  exit_on_stop_signals();
  const Devices devices(options, options.job);
  agree_on_flags(options);
  if (options.trace && options.job->leads()) Trace::check(*options.trace, options.out);
  TrainingRun run(devices, options, options, options);
  if (!run.is_finished()) {
    Session& session = run.plan(options, options.trace.has_value());
    catch_stop_signals();
    run.start();
    log_start(options, run, session);
    if (!train_with_progress(options, run, session)) throw Stopped();
  }
  print_summary(run, options.json);
}

}  // namespace soybean
