#include "apps/commands.h"
#include "apps/json_output.h"
#include "apps/layer_profile.h"
#include "apps/progress.h"
#include "engine/core/log.h"
#include "engine/core/text.h"
#include "tiling/search/planner.h"
#include "train/measure.h"
#include "train/report/table.h"
#include "train/run/agreement.h"
#include "train/run/choose_model.h"

namespace soybean {
namespace {

constexpr int64_t kWarmUpSteps = 2;

struct Timing {
  std::string strategy;
  /// In rising order.
  std::vector<double> seconds;
  int64_t bytes = 0;
  double predicted_seconds = 0;
  LayerProfile layers;

  double median() const { return (seconds[(seconds.size() - 1) / 2] + seconds[seconds.size() / 2]) / 2; }
};

Timing time_strategy(const Options& options, const Devices& devices, const Model& model, const std::string& strategy,
                     const Processor& rates) {
  ModelGraphs graphs = graphs_of(model);
  const StartingWeights weights = choose_weights(options, model, graphs.planned(), options.seed);
  PlanSettings settings = options;  // NOLINT(cppcoreguidelines-slicing): it is only these that are wanted
  settings.strategy = strategy;
  Session session(std::move(graphs), devices, settings, options.seed, options.layers);
  log_info(fmt::format("Timing {} on {}...", strategy, session.runner().executor().backend().description()));
  session.load(weights);

  Timing timing{strategy, {}, 0, session.plan().predicted_seconds, LayerProfile(session.graphs(), rates)};
  session.runner().on_pass = [&](int64_t step, const StepResult& result) {
    if (options.layers && step > kWarmUpSteps) timing.layers.add(result);
  };
  const std::unique_ptr<Dataset> data = synthetic_data_for(model, options.seed);
  TrainHooks hooks;
  hooks.after_step = [&](const StepRecord& record) {
    if (record.step > kWarmUpSteps) timing.seconds.push_back(record.seconds);
    timing.bytes = record.bytes_sent;
  };
  TrainSettings steps = train_settings(model, *data, kWarmUpSteps + options.steps.value_or(5), options.seed);
  steps.resident = options.resident;
  train(session.runner(), *data, steps, hooks);
  std::sort(timing.seconds.begin(), timing.seconds.end());
  return timing;
}

}  // namespace

void run_bench(const Options& options) {
  if (options.loader) return run_loader_bench(options);
  const Devices devices(options, options.job);
  const Model model = choose_model(options);
  agree_on_flags(options);
  agree_on_model(*options.job, model);
  std::vector<std::string> strategies;
  for (const std::string& text : options.strategies) strategies.push_back(Strategy::parse(text).name());
  Processor rates = options.layers ? mean_of(measure_processors(devices, {devices.precision()}, 0.3)) : Processor();
  rates.precision = devices.precision();
  rates.flops = rates.rate();
  std::vector<Timing> timings;
  timings.reserve(strategies.size());
  for (const std::string& strategy : strategies)
    timings.push_back(time_strategy(options, devices, model, strategy, rates));

  const auto data =
      std::find_if(timings.begin(), timings.end(), [](const Timing& timing) { return timing.strategy == "data"; });
  Json result = {{"model", model.name}, {"devices", devices.count()}, {"batch", model.recipe.batch}};
  const RateUnit unit(model);
  Table table({"strategy", "step", "fastest", "slowest", unit.name, "sent per step", "speed-up over data"}, 1);
  for (const Timing& timing : timings) {
    const Json speedup = data == timings.end() ? Json() : Json(data->median() / timing.median());
    result["results"].push_back({{"strategy", timing.strategy},
                                 {"seconds_per_step", timing.median()},
                                 {"bytes_per_step", timing.bytes},
                                 {"speedup", speedup},
                                 {"predicted_seconds", timing.predicted_seconds}});
    if (model.is_language())
      result["results"].back()["tokens_per_second"] =
          unit.of(static_cast<double>(model.recipe.batch) / timing.median());
    if (options.layers)
      result["results"].back().update({{"forward_seconds", timing.layers.forward_seconds()},
                                       {"limit_seconds", timing.layers.limit_seconds()},
                                       {"layers", timing.layers.json()}});
    table.add({timing.strategy, format_duration(timing.median()), format_duration(timing.seconds.front()),
               format_duration(timing.seconds.back()),
               fmt::format("{:.1f}", unit.of(static_cast<double>(model.recipe.batch) / timing.median())),
               format_bytes(timing.bytes), speedup.is_null() ? "-" : fmt::format("{:.2f}", speedup.get<double>())});
  }
  if (options.layers) result["device"] = {{"flops", rates.flops}, {"memory_bandwidth", rates.memory_bandwidth}};
  if (options.json) return print_json(result);
  fmt::print("{}, batch {}: the median of {}\n{}", printable(model.name), model.recipe.batch,
             plural(std::ssize(timings.front().seconds), "step"), table.format());
  if (!options.layers) return;
  for (const Timing& timing : timings)
    fmt::print("\n{}, for the mean worker, at {:.0f}% of the limit:\n{}", timing.strategy,
               100 * timing.layers.limit_seconds() / timing.median(), timing.layers.table());
  fmt::print(
      "\nA worker here does {:.0f} GFLOP/s in a large matrix product, and reads or writes {:.1f} GB/s.\nA kernel's "
      "limit is the longer of its times at those two rates.\n",
      rates.flops / 1e9, rates.memory_bandwidth / 1e9);
}

}  // namespace soybean
