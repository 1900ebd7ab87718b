#include "tests/support/backend_under_test.h"
#include "tests/support/catch.h"
#include "tests/support/samples.h"
#include "tests/support/share.h"
#include "tests/training/small_run.h"
#include "tiling/plan/baselines.h"
#include "tiling/search/planner.h"

namespace soybean {
namespace {

void check_plan(const SmallModel& small, const Plan& plan, const SmallRun& reference) {
  const SmallRun run = small.run(plan, make_backend_under_test(plan.devices()));
  check_same_run(run, reference);
  CHECK(run.evaluation.samples == small.data->size());
  CHECK(run.evaluation.accuracy == reference.evaluation.accuracy);
  CHECK(run.evaluation.top5 == reference.evaluation.top5);
  CHECK(std::abs(run.evaluation.loss - reference.evaluation.loss) <= 1e-4 * std::max(1.0, reference.evaluation.loss));
}

// Otherwise rounding on another processor could flip a ReLU or a pooling choice, and fail the tests below.
TEST_CASE("the small models' runs are not changed by noise of 1e-5", "[same-run]") {
  for (SmallModel& small : small_models()) {
    const SmallRun reference = small.reference();
    small.data = gaussian_data(small.model.input, class_count(small.model), small.data->size(), 1e-5F);
    CAPTURE(small.model.name);
    check_same_run(small.reference(), reference);
  }
}

TEST_CASE("every strategy on every worker count gives the one-worker run", "[same-run]") {
  for (const SmallModel& small : small_models()) {
    const SmallRun reference = small.reference();
    const ModelGraphs graphs = graphs_of(small.model);
    for (const int workers : worker_counts_under_test()) {
      for (const Strategy strategy : strategies_to_try(workers, 6)) {
        CAPTURE(small.model.name, workers, strategy.name());
        check_plan(small, plan_freely(graphs, workers, strategy), reference);
      }
    }
  }
}

// On 7 and 8 workers, the 11x11 stride-4 convolution and those named "wide" have halos wider than their tiles.
TEST_CASE("splitting every image by height, or by width, gives the one-worker run", "[same-run]") {
  for (const SmallModel& small : small_models()) {
    const SmallRun reference = small.reference();
    const Graph& graph = *small.network.graph;
    for (const int workers : share_of(worker_counts_under_test())) {
      for (const auto& names : {std::array{"p", "h"}, std::array{"q", "w"}}) {
        Plan plan = data_parallel_plan(graph, factor_devices(workers));
        for (size_t group = 0; group < plan.splits.size(); ++group) {
          const IndexSpace& space = graph.groups()[group].indices;
          const int index = space.find(names[0]) >= 0 ? space.find(names[0]) : space.find(names[1]);
          if (index >= 0 && space[index].splittable()) plan.splits[group].assign(plan.cuts.size(), index);
        }
        CAPTURE(small.model.name, workers, names[0]);
        check_plan(small, plan, reference);
      }
    }
  }
}

// One worker updates the second layer a block of its gradient at a time, and takes that layer's dx from panels of
// its weights. Under `data` with 8 samples on each worker, neither happens.
TEST_CASE("layers large enough to be run in blocks give the same run", "[same-run]") {
  const SmallModel wide(R"(
input: [4]
init: kaiming
layers: [{type: linear, out: 2063}, {type: linear, out: 1021}]
train: {batch: 16, optimizer: {type: adamw, lr: 0.001, eps: 0.001}}
)",
                        16);
  check_same_run(wide.run(data_parallel_plan(*wide.network.graph, {}), make_backend_under_test(1)),
                 wide.run(data_parallel_plan(*wide.network.graph, {2}), make_cpu_backend(2, 1)));
}

TEST_CASE("the same run twice gives the same bits", "[same-run]") {
  for (const SmallModel& small : small_models()) {
    const Plan plan = random_plan(*small.network.graph, factor_devices(worker_counts_under_test().back()), 1);
    const SmallRun first = small.run(plan, make_backend_under_test(plan.devices()));
    const SmallRun second = small.run(plan, make_backend_under_test(plan.devices()));
    CHECK(first.losses == second.losses);
    for (const auto& [name, update] : first.updates) CHECK(update.values == second.updates.at(name).values);
  }
}

TEST_CASE("verify passes on random models under random plans", "[same-run]") {
  const std::vector<int> counts = worker_counts_under_test();
  for (uint64_t seed = 0; seed < 200; ++seed) {
    if (!is_in_share(seed)) continue;
    const Model model = seed < 60 || seed >= 160 ? random_model(seed, 5) : random_branched_model(seed, 8);
    const Network network = build_network(model, model.recipe.batch);
    const int workers = counts[seed % counts.size()];
    const Plan plan = (seed % 3 == 0 ? random_plan : random_mixed_plan)(*network.graph, factor_devices(workers), seed);
    const Verification result = verify_model(model, plan, make_backend_under_test(workers), {network, seed}, seed);
    CAPTURE(seed, result.differences.front().name, result.differences.front().error);
    CHECK(result.passed());
    CHECK(result.bytes_sent == predict_traffic(*network.graph, plan).total);
  }
}

}  // namespace
}  // namespace soybean
