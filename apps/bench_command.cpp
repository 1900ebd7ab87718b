#include "apps/agreement.h"
#include "apps/choose.h"
#include "apps/commands.h"
#include "apps/json_output.h"
#include "apps/layer_profile.h"
#include "apps/measure.h"
#include "apps/runner.h"
#include "apps/table.h"
#include "engine/core/log.h"
#include "engine/core/text.h"
#include "tiling/search/forecast.h"
#include "train/save_weights.h"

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

Timing time_strategy(const Options& options, const DeviceChoice& devices, const Model& model, const Network& network,
                     const PlanRequest& request) {
  const std::unique_ptr<Dataset> data = make_synthetic_data(model.input, network.classes(), options.seed);
  const StartingWeights weights = choose_weights(options, network);
  const Plan plan = make_plan(*network.graph, request).plan;
  agree_on_plan(*options.job, plan, request.strategy.name());
  Runner runner(model, network, plan, devices.make_backend(), *data, nullptr, {options.layers});
  log_info(fmt::format("Timing {} on {}...", request.strategy.name(), runner.executor->backend().description()));
  load_weights(weights, *runner.executor);

  Timing timing{request.strategy.name(),
                {},
                0,
                Forecast(*network.graph, request).timeline(plan).seconds,
                LayerProfile(*network.graph)};
  TrainHooks hooks;
  hooks.with_result = [&](int64_t step, const StepResult& result) {
    if (options.layers && step > kWarmUpSteps) timing.layers.add(result);
  };
  hooks.after_step = [&](const StepRecord& record) {
    if (record.step > kWarmUpSteps) timing.seconds.push_back(record.seconds);
    timing.bytes = record.bytes_sent;
  };
  train(*runner.executor, runner.training, *data,
        train_settings(model, *data, kWarmUpSteps + options.steps.value_or(5), options.seed), hooks);
  std::sort(timing.seconds.begin(), timing.seconds.end());
  return timing;
}

}  // namespace

void run_bench(const Options& options) {
  if (options.loader) return run_loader_bench(options);
  const DeviceChoice devices(options);
  const Model model = choose_model(options);
  agree_on_flags(options);
  agree_on_model(*options.job, model);
  const Network network = build_network(model, model.batch);
  std::vector<PlanRequest> requests;
  for (const std::string& strategy : options.strategies) {
    requests.emplace_back(choose_request(options, devices, model, *network.graph)).strategy = Strategy::parse(strategy);
  }
  std::vector<Timing> timings;
  timings.reserve(requests.size());
  for (const PlanRequest& request : requests)
    timings.push_back(time_strategy(options, devices, model, network, request));

  const auto data =
      std::find_if(timings.begin(), timings.end(), [](const Timing& timing) { return timing.strategy == "data"; });
  Json result = {{"model", model.name}, {"devices", devices.count()}, {"batch", model.batch}};
  Table table({"strategy", "step", "fastest", "slowest", "images/s", "sent per step", "speed-up over data"}, 1);
  for (const Timing& timing : timings) {
    const Json speedup = data == timings.end() ? Json() : Json(data->median() / timing.median());
    result["results"].push_back({{"strategy", timing.strategy},
                                 {"seconds_per_step", timing.median()},
                                 {"bytes_per_step", timing.bytes},
                                 {"speedup", speedup},
                                 {"predicted_seconds", timing.predicted_seconds}});
    if (options.layers)
      result["results"].back().update(
          {{"forward_seconds", timing.layers.forward_seconds()}, {"layers", timing.layers.json()}});
    table.add({timing.strategy, format_duration(timing.median()), format_duration(timing.seconds.front()),
               format_duration(timing.seconds.back()),
               fmt::format("{:.1f}", static_cast<double>(model.batch) / timing.median()), format_bytes(timing.bytes),
               speedup.is_null() ? "-" : fmt::format("{:.2f}", speedup.get<double>())});
  }
  Processor rates;
  if (options.layers) {
    rates = measure_processor(devices);
    result["device"] = {{"flops", rates.flops}, {"memory_bandwidth", rates.memory_bandwidth}};
  }
  if (options.json) return print_json(result);
  fmt::print("{}, batch {}: the median of {}\n{}", printable(model.name), model.batch,
             plural(std::ssize(timings.front().seconds), "step"), table.format());
  if (!options.layers) return;
  for (const Timing& timing : timings)
    fmt::print("\n{}, for the mean worker:\n{}", timing.strategy, timing.layers.table());
  fmt::print("\nA worker here does {:.0f} GFLOP/s in a large matrix product, and reads or writes {:.1f} GB/s.\n",
             rates.flops / 1e9, rates.memory_bandwidth / 1e9);
}

}  // namespace soybean
