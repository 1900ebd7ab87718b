#include <filesystem>
#include "data/open_data.h"
#include "engine/core/file.h"
#include "models/yaml/model_file.h"
#include "tests/support/backend_under_test.h"
#include "tests/support/catch.h"
#include "tests/training/small_run.h"
#include "tiling/plan/baselines.h"
#include "tiling/search/planner.h"

namespace soybean {
namespace {

TEST_CASE("five steps give PyTorch's losses and updates", "[pytorch]") {
  // Relative to the working directory, so that a copied build runs too.
  const std::filesystem::path fixtures = "tests/fixtures/pytorch";
  for (const char* name : {"linear_sgd", "alexnet_momentum", "conv_nesterov", "max_pool_dampening", "avg_pool_adamw",
                           "residual", "gated", "batch_norm_offset", "accumulated_batch_norm"}) {
    const Model model = read_model(open_model_file(fixtures / name / "model.yaml"));
    const Network network = build_network(model, model.recipe.batch);
    const std::unique_ptr<Dataset> data = open_data(fixtures / name / "data.safetensors", {model.input}).train;
    const StartingWeights weights(network, 0, fixtures / name / "initial.safetensors", false);
    for (const int workers : {1, 3, 4}) {
      CAPTURE(name, workers);
      const Plan plan = random_plan(*network.graph, factor_devices(workers), 1);
      check_same_run(train_five_steps(model, plan, make_backend_under_test(workers), *data, weights, false),
                     recorded_run(fixtures / name));
    }
  }
}

TEST_CASE("each loss, group and average gives PyTorch's run under uneven splits and micro-batches", "[pytorch]") {
  for (const char* name : {"weighted_smoothed", "mse_adam", "l1_momentum", "bce_adamw"}) {
    const std::filesystem::path folder = std::filesystem::path("tests/fixtures/pytorch") / name;
    const Model model = read_model(open_model_file(folder / "model.yaml"));
    const ModelGraphs graphs = graphs_of(model);
    DataRequest request{model.input};
    if (model.loss.kind != Loss::Kind::CrossEntropy) request.answers = DataRequest::Answers::Numbers;
    const std::unique_ptr<Dataset> data = open_data(folder / "data.safetensors", request).train;
    const StartingWeights weights(graphs.planned(), 0, folder / "initial.safetensors", false);
    for (const int workers : {1, 2, 3, 4}) {
      for (const Strategy strategy : strategies_to_try(workers, 4)) {
        CAPTURE(name, workers, strategy.name());
        const Plan plan = make_plan(graphs.workload(), {factor_devices(workers), strategy}).plan;
        check_same_run(train_five_steps(model, plan, make_backend_under_test(workers), *data, weights, false),
                       recorded_run(folder));
      }
    }
  }
}

TEST_CASE("a tied weight, a norm limit and uneven micro-batches give PyTorch's run under every plan", "[pytorch]") {
  const std::filesystem::path folder = "tests/fixtures/pytorch/tied_clipped";
  const Model model = read_model(open_model_file(folder / "model.yaml"));
  const ModelGraphs graphs = graphs_of(model);
  const std::unique_ptr<Dataset> data = open_data(folder / "data.safetensors", {model.input}).train;
  const StartingWeights weights(graphs.planned(), 0, folder / "initial.safetensors", false);
  const SmallRun expected = recorded_run(folder);
  REQUIRE(std::ranges::min(expected.grad_norms) > 1.5 * model.recipe.clip_norm);

  for (int workers = 1; workers <= 7; ++workers) {
    for (const Strategy strategy : strategies_to_try(workers, 12)) {
      CAPTURE(workers, strategy.name());
      const Plan plan = make_plan(graphs.workload(), {factor_devices(workers), strategy}).plan;
      check_same_run(train_five_steps(model, plan, make_backend_under_test(workers), *data, weights, false), expected);
    }
  }
}

}  // namespace
}  // namespace soybean
