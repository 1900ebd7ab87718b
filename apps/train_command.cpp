#include <algorithm>

#include "apps/agreement.h"
#include "apps/choose.h"
#include "apps/choose_classes.h"
#include "apps/choose_data.h"
#include "apps/commands.h"
#include "apps/json_output.h"
#include "apps/plan_report.h"
#include "apps/stop_signals.h"
#include "apps/trace.h"
#include "apps/training_run.h"
#include "engine/core/log.h"
#include "engine/core/text.h"
#include "models/yaml/model_file.h"
#include "tiling/report/plan_file.h"
#include "train/save_weights.h"

namespace soybean {
namespace {

int64_t choose_steps(const Options& options, const Model& model, const Dataset& data) {
  if (data.size() == Dataset::kEndless) {
    if (!options.steps) throw InputError("synthetic data has no end; say how long to train with --steps N");
    if (options.epochs) throw InputError("synthetic data has no epochs; use --steps alone");
    return *options.steps;
  }
  const int64_t of_epochs = steps_of_epochs(model, data);
  return options.steps && !options.epochs ? *options.steps : std::min(of_epochs, options.steps.value_or(of_epochs));
}

std::map<std::string, Shape> persistent_shapes(const Graph& graph) {
  std::map<std::string, Shape> shapes;
  for (const TensorInfo& tensor : graph.tensors()) {
    if (tensor.kind == TensorKind::Parameter || tensor.kind == TensorKind::State) shapes[tensor.name] = tensor.shape;
  }
  return shapes;
}

void log_data(const DataParts& data) {
  if (data.train->size() == Dataset::kEndless) return;
  log_info(fmt::format("Data: {}{}{}.", plural(data.train->size(), "sample"),
                       data.held_out ? fmt::format(", and {} held out", format_count(data.held_out->size())) : "",
                       data.classes.empty() ? "" : ". Classes: " + join_some(data.classes)));
}

void log_start(const Options& options, const DeviceChoice& devices, const Model& model, const Graph& graph,
               const Plan& plan, const Backend& backend) {
  log_info(fmt::format("{}: {} parameters, batch {}, on {}.", model.name, format_count(graph.parameter_count()),
                       model.batch, backend.description()));
  for (const std::string& line : plan_in_brief(graph, plan, plan_name(options))) log_info(line);
  if (plan.devices() > 1 && !options.topology && !options.plan && options.strategy == "auto" &&
      options.objective == "time") {
    log_info(fmt::format("It assumes the topology '{}'; 'soybean profile' measures this machine's.",
                         choose_topology(options, devices).name));
  }
}

void print_summary(const RunSummary& summary, const RunFolder& folder, const DataParts& data, bool json) {
  const double rate = summary.samples > 0 ? static_cast<double>(summary.samples) / summary.seconds : 0;
  if (json) {
    Json result = {{"steps", summary.steps},        {"loss", summary.loss ? Json(*summary.loss) : Json()},
                   {"seconds", summary.seconds},    {"samples_per_second", rate},
                   {"out", folder.path().string()}, {"skipped_images", data.skipped.size()}};
    if (const auto& scores = summary.evaluation) {
      result.update({{"val_loss", scores->loss},
                     {"val_accuracy", scores->accuracy},
                     {"val_top5", scores->top5},
                     {"val_samples", scores->samples}});
    }
    return print_json(result);
  }
  if (summary.samples == 0) {
    fmt::print("The run has finished its {} already.\n", plural(summary.steps, "step"));
  } else {
    fmt::print("Trained {} in {} at {:.1f} images/s; the last loss was {:.4f}.\n",
               plural(summary.steps - summary.first_step, "step"), format_duration(summary.seconds), rate,
               *summary.loss);
  }
  if (const auto& scores = summary.evaluation) {
    fmt::print("Test accuracy: {:.2f}% on {}.\n", 100 * scores->accuracy, plural(scores->samples, "held-out sample"));
  }
  fmt::print("Weights: {}\n", printable(folder.weights_path().string()));
}

}  // namespace

void run_train(const Options& options) {
  // Everything that can be wrong with the input is found before anything is written.
  exit_on_stop_signals();
  const DeviceChoice devices(options);
  Model model = choose_model(options, options.data != kSynthetic);
  Network network = build_network(model, model.batch);
  agree_on_flags(options);
  agree_on_model(*options.job, model);
  RunFolder folder(options);
  const ResumePoint point = find_resume_point(options, folder);
  if (options.trace && options.job->leads()) Trace::check(*options.trace, options.out);

  const DataRequest data_request = choose_data_request(options, devices, model);
  DataParts data = choose_data(options, data_request);
  if (options.classes == "auto") {
    model = with_classes(model, classes_of(data));
    network = build_network(model, model.batch);
  }
  refuse_one_score(model, network);
  if (!data.train) data.train = make_synthetic_data(model.input, network.classes(), point.seed);
  // A resumed run needs no starting weights, and they may be gone.
  const std::optional<StartingWeights> weights =
      point.step > 0 ? std::nullopt : std::optional(choose_weights(options, network));
  if (options.classes != "auto")
    adopt_classes(data, weights ? weights->classes() : point.classes, weights && !options.classes);
  check_classes(options, data, network.classes());

  TrainSettings settings = train_settings(model, *data.train, choose_steps(options, model, *data.train), point.seed);
  settings.shuffle = point.shuffle;
  settings.done = point.step;
  settings.checkpoint_every = options.checkpoint_every;
  settings.loader_threads = data_request.threads;
  const RunIdentity run{model_in_words(model),
                        model.batch,
                        data_in_words(*data.train),
                        data.classes,
                        point.seed,
                        point.shuffle,
                        persistent_shapes(*network.graph)};
  folder.require_same_run(run);
  RunSummary summary{point.step, point.step, folder.logged().loss, folder.logged().evaluation};
  if (point.step >= settings.steps && point.has_weights) return print_summary(summary, folder, data, options.json);

  if (point.step > 0 && !point.has_checkpoint) {
    throw InputError(
        "{} holds a finished run's weights, but no checkpoint to go on from. Start from them with --weights and "
        "another --out, or pass --overwrite.",
        *options.out);
  }
  PlanRequest request = choose_request(options, devices, model, *network.graph);
  const Plan plan = choose_plan(options, devices, *network.graph, request).plan;
  catch_stop_signals();
  agree_on_plan(*options.job, plan, plan_name(options));
  Runner runner(model, network, plan, devices.make_backend(), *data.train, data.held_out.get(),
                {options.trace.has_value(), request.memory_limit});
  weights ? load_weights(*weights, *runner.executor) : restore(folder, run, *runner.executor);
  folder.begin(model, run, format_plan(*network.graph, plan, model.name));

  report_data(data);
  for (const std::string& warning : model.imported ? model.imported->warnings : std::vector<std::string>())
    log_warning(warning);
  log_data(data);
  log_start(options, devices, model, *network.graph, plan, runner.executor->backend());
  if (options.job->size() > 1)
    log_info("To stop with a checkpoint, send SIGUSR1: launchers allow little time after other signals.");
  if (point.step > 0) log_info(fmt::format("Resuming after step {}.", point.step));
  train_and_record(options, runner, data, settings, run, point.evaluated, folder, summary);
  folder.finish(network, *runner.executor, data.classes, summary.steps);
  print_summary(summary, folder, data, options.json);
}

}  // namespace soybean
