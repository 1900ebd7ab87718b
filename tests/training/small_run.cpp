#include "tests/training/small_run.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "engine/core/file.h"
#include "tests/support/catch.h"
#include "tests/support/samples.h"
#include "tests/support/share.h"
#include "tiling/cost/traffic.h"
#include "tiling/plan/baselines.h"
#include "train/run/batch_feed.h"
#include "train/run/choose_data.h"
#include "train/save_weights.h"
#include "train/verification.h"

namespace soybean {

std::vector<Strategy> strategies_to_try(int workers, int randoms) {
  std::vector<Strategy> strategies = {Strategy()};
  if (workers == 1) return strategies;
  strategies.insert(strategies.end(), kBaselines.begin(), kBaselines.end());
  for (int seed = 0; seed < randoms; ++seed) strategies.push_back({Strategy::Kind::Random, 100ULL * workers + seed});
  return share_of(strategies);
}

Plan plan_freely(const ModelGraphs& graphs, int workers, Strategy strategy) {
  return make_plan(graphs.workload(),
                   {.cuts = factor_devices(workers), .strategy = strategy, .in_parts = graphs.in_parts()})
      .plan;
}

BackendFactory only(std::unique_ptr<Backend> backend) {
  return [held = std::make_shared<std::unique_ptr<Backend>>(std::move(backend))] {
    SOYBEAN_ASSERT(*held != nullptr);
    return std::move(*held);
  };
}

Verification verify_model(const Model& model, const Plan& plan, std::unique_ptr<Backend> backend,
                          StartingWeights weights, uint64_t seed, ElementType precision) {
  weights.randomise_zeros();
  const std::unique_ptr<Dataset> data = synthetic_data_for(model, seed);
  ModelGraphs graphs = graphs_of(model).in_precision(precision);
  graphs.follow(plan);
  return verify_step(graphs, plan, std::move(backend), weights,
                     BatchFeed(Batch(*data, {}, 0), {*graphs.planned().graph, model.loss}), model.recipe.batch,
                     {seed, 1, model.lr});
}

SmallRun train_five_steps(const Model& model, const Plan& plan, std::unique_ptr<Backend> backend, const Dataset& data,
                          const StartingWeights& weights, bool shuffle, ElementType precision) {
  ModelGraphs graphs = graphs_of(model).in_precision(precision);
  graphs.follow(plan);
  const Network& network = graphs.planned();
  Runner runner(graphs, plan, only(std::move(backend)));
  std::vector<StepKind> kinds = steps_over(data, graphs, Mode::Training);
  for (const StepKind kind : steps_over(data, graphs, Mode::Evaluation)) kinds.push_back(kind);
  runner.prepare(kinds);
  Executor& executor = runner.executor();
  executor.poison_scratch();
  load_weights(weights, executor);
  SmallRun run;
  for (const Parameter& parameter : network.parameters) {
    for (const std::string& name : names_of(parameter)) run.updates[name] = executor.state().read(parameter.name);
    if (model.recipe.ema > 0) run.updates[parameter.name + ".ema"] = executor.state().read(parameter.name);
  }

  TrainSettings settings = train_settings(model, data, 5, 11);
  settings.shuffle = shuffle;
  TrainHooks hooks;
  hooks.after_step = [&](const StepRecord& record) {
    run.losses.push_back(record.loss);
    if (record.grad_norm) run.grad_norms.push_back(*record.grad_norm);
    CHECK(record.bytes_sent == predict_traffic(graphs.workload(record.samples), plan).total);
  };
  train(runner, data, settings, hooks);
  run.evaluation = evaluate(runner, data, {.loss = model.loss}).value();

  for (auto& [name, update] : run.updates) {
    const bool is_average = name.ends_with(".ema");
    CHECK((is_average || executor.state().copies_agree(network.parameter(name).name)));
    const HostTensor final = executor.state().read(is_average ? name : network.parameter(name).name);
    std::transform(final.values.begin(), final.values.end(), update.values.begin(), update.values.begin(),
                   std::minus<>());
    if (!is_average && !network.parameter(name).stored_shape.empty())
      update.shape = network.parameter(name).stored_shape;
  }
  return run;
}

SmallRun recorded_run(const std::filesystem::path& folder, const char* first_weights) {
  SmallRun run;
  run.losses = nlohmann::json::parse(read_text_file(folder / "losses.json", 1000)).get<std::vector<double>>();
  if (exists(folder / "grad_norms.json")) {
    run.grad_norms = nlohmann::json::parse(read_text_file(folder / "grad_norms.json", 1000)).get<std::vector<double>>();
  }
  const SafetensorsFile initial(folder / first_weights);
  const SafetensorsFile final(folder / "final.safetensors");
  for (const auto& [name, entry] : initial.entries()) {
    if (!SafetensorsFile::is_real(entry.dtype)) continue;
    std::vector<float>& update = (run.updates[name] = final.read(name)).values;
    std::transform(update.begin(), update.end(), initial.read(name).values.begin(), update.begin(), std::minus<>());
    if (!exists(folder / "average.safetensors")) continue;
    std::vector<float>& moved =
        (run.updates[name + ".ema"] = SafetensorsFile(folder / "average.safetensors").read(name)).values;
    std::transform(moved.begin(), moved.end(), initial.read(name).values.begin(), moved.begin(), std::minus<>());
  }
  return run;
}

void check_same_run(const SmallRun& tested, const SmallRun& reference) {
  REQUIRE_FALSE(reference.losses.empty());
  REQUIRE(tested.losses.size() == reference.losses.size());
  for (size_t step = 0; step < tested.losses.size(); ++step) {
    CAPTURE(step);
    CHECK(std::abs(tested.losses[step] - reference.losses[step]) <=
          1e-4 * std::max(1.0, std::abs(reference.losses[step])));
  }
  REQUIRE(tested.grad_norms.size() == reference.grad_norms.size());
  for (size_t step = 0; step < tested.grad_norms.size(); ++step)
    CHECK(std::abs(tested.grad_norms[step] - reference.grad_norms[step]) <= 1e-3 * reference.grad_norms[step]);
  if (reference.evaluation.samples > 0) {
    CHECK(std::abs(tested.evaluation.loss - reference.evaluation.loss) <=
          1e-4 * std::max(1.0, std::abs(reference.evaluation.loss)));
  }
  const Difference worst = compare(tested.updates, reference.updates).front();
  CAPTURE(worst.name);
  CHECK(worst.error <= 1e-3);
}

SmallModel::SmallModel(const std::string& yaml, int64_t samples)
    : model(model_from(yaml)),
      network(build_network(model, model.recipe.batch)),
      data(gaussian_data(model.input, class_count(model), samples)),
      weights(network, 3) {
  weights.randomise_zeros();
}

SmallRun SmallModel::run(const Plan& plan, std::unique_ptr<Backend> backend) const {
  return train_five_steps(model, plan, std::move(backend), *data, weights, true);
}

SmallRun SmallModel::reference() const { return run(data_parallel_plan(*network.graph, {}), make_cpu_backend(1, 1)); }

std::vector<SmallModel> small_models() {
  std::vector<SmallModel> models;
  // A batch of 5, and a last batch of 3.
  models.emplace_back(R"(
name: alexnet-like
input: [3, 51, 43]
init: kaiming
layers:
  - {name: first, type: conv, out: 6, kernel: 11, stride: 4, padding: 2}
  - {type: relu}
  - {type: lrn, size: 5, alpha: 0.5, k: 2}
  - {type: max_pool, kernel: 3, stride: 2}
  - {name: wide, type: conv, out: 9, kernel: 5, padding: 2, groups: 3}
  - {type: relu}
  - {type: dropout, p: 0.2}
  - {type: avg_pool, kernel: 2, ceil: true}
  - {type: flatten}
  - {type: linear, out: 17}
  - {type: relu}
  - {type: dropout, p: 0.4}
  - {type: linear, out: 7}
train: {batch: 5, optimizer: {type: sgd, lr: 0.001, momentum: 0.9, weight_decay: 0.01}}
)",
                      13);
  // A batch smaller than most worker counts, and a last batch of 1.
  models.emplace_back(R"(
name: odd-convolutions
input: [2, 9, 8]
init: kaiming
layers:
  - {type: conv, out: 5, kernel: 3, padding: 1}
  - {type: relu}
  - {name: wide, type: conv, out: 4, kernel: 7, padding: 3, bias: false}
  - {type: conv, out: 8, kernel: [3, 2], stride: [1, 2], padding: [2, 0], dilation: [2, 1]}
  - {type: max_pool, kernel: 2, padding: 1, ceil: true}
  - {type: conv, out: 3, kernel: 1, stride: 2}
  - {type: flatten}
  - {type: dropout, p: 0.1}
  - {type: linear, out: 3}
train: {batch: 2, optimizer: {type: adamw, lr: 0.001, eps: 0.001}}
)",
                      5);
  // Channels enough for Winograd's algorithm, with its fused bias, ReLU and ReLU's gradient.
  models.emplace_back(R"(
name: vgg-like
input: [3, 12, 10]
init: kaiming
layers:
  - {type: conv, out: 17, kernel: 3, padding: 1}
  - {type: relu}
  - {type: conv, out: 20, kernel: 3, padding: 1}
  - {type: relu}
  - {type: max_pool, kernel: 2}
  - {type: flatten}
  - {type: linear, out: 6}
train: {batch: 3, optimizer: {type: sgd, lr: 0.001, momentum: 0.9}}
)",
                      6);
  // Sizes that divide evenly, so that transfers are collectives.
  models.emplace_back(R"(
name: even-mlp
input: [48]
init: kaiming
layers:
  - {type: linear, out: 48, bias: false}
  - {type: linear, out: 24}
  - {type: relu}
  - {type: dropout, p: 0.3}
  - {type: linear, out: 24}
train: {batch: 24, optimizer: {type: sgd, lr: 0.001}}
)",
                      48);
  return models;
}

}  // namespace soybean
