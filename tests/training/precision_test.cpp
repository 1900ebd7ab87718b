#include "ops/ops.h"
#include "tests/support/backend_under_test.h"
#include "tests/support/catch.h"
#include "tests/support/samples.h"
#include "tests/support/share.h"
#include "tests/support/tensor_feed.h"
#include "tests/training/small_run.h"
#include "tiling/cost/traffic.h"
#include "tiling/plan/baselines.h"
#include "train/save_weights.h"

namespace soybean {
namespace {

constexpr ElementType kBf16 = ElementType::BFloat16;

TEST_CASE("in BF16, random models under random plans stay near float32, and send exactly the plan's bytes", "[bf16]") {
  const std::vector<int> counts = worker_counts_under_test();
  for (uint64_t seed = 0; seed < 120; ++seed) {
    if (!is_in_share(seed)) continue;
    Model model = seed < 60 ? random_model(seed, 5) : random_branched_model(seed, 8);
    if (seed % 4 == 1) model.recipe.clip_norm = 0.5;
    const ModelGraphs graphs = graphs_of(model).in_precision(kBf16);
    const int workers = counts[seed % counts.size()];
    Plan plan = random_plan(*graphs.planned().graph, factor_devices(workers), seed);
    plan.alike.assign(plan.cuts.size(), seed % 3 == 0);
    CAPTURE(seed);
    const Verification result =
        verify_model(model, plan, make_backend_under_test(workers), {graphs.planned(), seed}, seed, kBf16);
    CAPTURE(result.differences.front().name, result.differences.front().error, result.tolerance);
    CHECK(result.passed());
    CHECK(result.bytes_sent == predict_traffic(graphs.workload(), plan).total);
  }
}

TEST_CASE("five steps in BF16, whole or in micro-batches, follow float32's under any plan", "[bf16]") {
  for (SmallModel& small : small_models()) {
    for (const int64_t microbatches : {1, 2}) {
      small.model.recipe.microbatches = microbatches;
      const ModelGraphs graphs = graphs_of(small.model).in_precision(kBf16);
      const SmallRun reference = small.reference();
      for (const int workers : share_of<int>({1, 3, 4})) {
        const Plan plan = random_plan(*graphs.planned().graph, factor_devices(workers), microbatches);
        CAPTURE(small.model.name, microbatches, workers);
        const SmallRun run = train_five_steps(small.model, plan, make_backend_under_test(workers), *small.data,
                                              small.weights, true, kBf16);
        for (size_t step = 0; step < 5; ++step) CHECK(std::abs(run.losses[step] / reference.losses[step] - 1) < 0.03);
        CHECK(run.losses != reference.losses);
      }
    }
  }
}

/// y = w·x for one weight, so that a loss of y has the gradient x.
ModelGraphs one_weight(Recipe recipe, float value) {
  const ModelDefinition model = [=](Builder& b) {
    const Tensor x = b.input("x", {1});
    const Tensor frozen = b.parameter("frozen", {1, 1}, 0, 1.001);
    b.result("other", linear(x, frozen));
    b.loss(mean(linear(x, b.parameter("w", {1, 1}, 0, value))));
  };
  recipe.frozen = {"frozen"};
  return {model, std::move(recipe), Mode::Training, kBf16};
}

TEST_CASE("in BF16, updates far below a weight's last bit still add up, and frozen weights lose nothing", "[bf16]") {
  const ModelGraphs graphs = one_weight({.batch = 2, .optimizer = Sgd{}}, 1);
  HostTensor ones({2, 1});
  ones.values = {1, 1};
  const TensorFeed feed({{"x", ones}});
  for (const int workers : {1, 2}) {
    Runner runner(graphs, data_parallel_plan(*graphs.planned().graph, factor_devices(workers)),
                  [=] { return make_backend_under_test(workers); });
    // Evaluation needs no float32 weights, and the training that follows must still get them.
    runner.prepare({{Mode::Evaluation, 2}});
    load_weights({graphs.planned(), 0}, runner.executor());
    runner.prepare({{Mode::Training, 2}});
    double loss = 0;
    for (int64_t step = 1; step <= 1000; ++step) {
      runner.start({Mode::Training, 2}, {0, step, 1e-5}, feed);
      loss = runner.finish().loss;
    }
    CHECK(std::abs(runner.executor().state().read("w").values[0] - 0.99) < 1e-4);
    CHECK(loss == static_cast<float>(BFloat16(0.99F)));
    CHECK(runner.executor().state().read("frozen").values[0] == 1.001F);
  }
}

TEST_CASE("the same plan sends at most 55% of its float32 bytes in BF16", "[bf16]") {
  for (const char* name : {"alexnet", "vgg16", "resnet50", "mlp"}) {
    const ModelGraphs wide = graphs_of(built_in_model(name));
    const ModelGraphs narrow = wide.in_precision(kBf16);
    for (const char* strategy : {"data", "model", "owt", "random:1"}) {
      const Plan plan = make_plan(wide.workload(), {{2, 2, 2}, Strategy::parse(strategy)}).plan;
      CAPTURE(name, strategy);
      CHECK(100 * predict_traffic(narrow.workload(), plan).total <= 55 * predict_traffic(wide.workload(), plan).total);
    }
  }
}

}  // namespace

}  // namespace soybean
