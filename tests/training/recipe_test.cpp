#include <algorithm>
#include <set>
#include <string>
#include <vector>

#include "tests/support/backend_under_test.h"
#include "tests/support/catch.h"
#include "tests/support/samples.h"
#include "tests/training/small_run.h"
#include "tiling/cost/traffic.h"
#include "tiling/lower/lower.h"
#include "tiling/plan/baselines.h"

namespace soybean {
namespace {

std::set<std::string> kernels_of(const ModelGraphs& graphs, const Microbatch& pass) {
  const Graph& graph = *graphs.network(pass).graph;
  const Program program = lower(graph, data_parallel_plan(graph, {}));
  std::set<std::string> labels;
  const DeviceProgram& device = program.devices[0];
  for (const Instruction& instruction : device.instructions) {
    labels.insert(instruction.label);
    // A batch is labelled by its first part alone.
    for (const Compute& part : instruction.kernels())
      labels.insert(device.buffers[part.outputs[0].buffer].name + " " + part.op->name());
  }
  return labels;
}

TEST_CASE("micro-batches do not change a run that has no batch norm, dropout included", "[same-run]") {
  for (SmallModel& small : small_models()) {
    const SmallRun reference = small.reference();
    for (const int64_t microbatches : {int64_t{2}, std::min<int64_t>(small.model.recipe.batch, 5)}) {
      small.model.recipe.microbatches = microbatches;
      const Plan plan = random_plan(*graphs_of(small.model).planned().graph, {3}, microbatches);
      CAPTURE(small.model.name, microbatches);
      check_same_run(small.run(plan, make_backend_under_test(3)), reference);
    }
  }
}

// The shared matrix is too large for a bucket, and the small ones after it fill more than one.
TEST_CASE("large tied weights and full buckets give the one-worker run, clipped and accumulated", "[same-run]") {
  std::string layers = "{name: a, type: linear, out: 263}, {type: tanh}, {type: linear, out: 263, tie: a}";
  for (int i = 0; i < 6; ++i) layers += ", {type: tanh}, {type: linear, out: 240}";
  const SmallModel tied(
      "{input: [263], init: kaiming, layers: [" + layers +
          "], train: {batch: 5, microbatches: 2, clip_norm: 0.5, optimizer: {lr: 0.05, momentum: 0.9}}}",
      8);
  const ModelGraphs graphs = graphs_of(tied.model);
  const SmallRun reference = tied.run(data_parallel_plan(*graphs.planned().graph, {}), make_cpu_backend(1, 1));
  REQUIRE(std::ranges::min(reference.grad_norms) > 0.5);
  for (const int workers : {2, 6}) {
    for (const Strategy strategy : strategies_to_try(workers, 2)) {
      CAPTURE(workers, strategy.name());
      check_same_run(tied.run(make_plan(graphs.workload(), {factor_devices(workers), strategy}).plan,
                              make_backend_under_test(workers)),
                     reference);
    }
  }
}

TEST_CASE("verify passes on random models that clip and accumulate", "[same-run]") {
  const std::vector<int> counts = worker_counts_under_test();
  for (uint64_t seed = 0; seed < 30; ++seed) {
    Model model = random_model(seed, 5);
    model.recipe.clip_norm = seed % 3 == 0 ? 0 : 0.1;
    model.recipe.microbatches = std::min<int64_t>(model.recipe.batch, 1 + static_cast<int64_t>(seed % 4));
    const ModelGraphs graphs = graphs_of(model);
    const int workers = counts[seed % counts.size()];
    const Plan plan = random_mixed_plan(*graphs.planned().graph, factor_devices(workers), seed);
    const Verification result =
        verify_model(model, plan, make_backend_under_test(workers), {graphs.planned(), seed}, seed);
    CAPTURE(seed, result.differences.front().name, result.differences.front().error);
    CHECK(result.passed());
    CHECK(result.bytes_sent == predict_traffic(graphs.workload(), plan).total);
  }
}

TEST_CASE("a product is fused with whatever alone reads its gradient", "[same-run]") {
  Model model = model_from(R"(
input: [8]
layers: [{name: a, type: linear, out: 8}, {name: b, type: linear, out: 8, tie: a}, {name: c, type: linear, out: 3}]
train: {batch: 4}
)");
  const std::set<std::string> plain = kernels_of(graphs_of(model), {Mode::Training, 4});
  CHECK(plain.contains("c linear dw + sgd"));
  CHECK(plain.contains("a.weight sgd"));
  CHECK(kernels_of(graphs_of(model), {Mode::Training, 2, 4, false}).contains("c linear dw + accumulate"));
  model.recipe.clip_norm = 1;
  CHECK(kernels_of(graphs_of(model), {Mode::Training, 4}).contains("c.weight sgd"));
}

TEST_CASE("under data parallelism, ties and micro-batches send nothing more, and a norm limit one number",
          "[same-run]") {
  Model model = model_from(
      "{input: [8], layers: [{name: a, type: linear, out: 8}, {type: linear, out: 8, tie: a}], train: {batch: 12}}");
  const auto bytes = [&] {
    const ModelGraphs graphs = graphs_of(model);
    return predict_traffic(graphs.workload(), data_parallel_plan(*graphs.planned().graph, {2, 2})).total;
  };
  constexpr int64_t kAllReduceBytes = int64_t{2} * 3 * 4;
  CHECK(bytes() == kAllReduceBytes * (64 + 8 + 8));
  model.recipe.microbatches = 3;
  CHECK(bytes() == kAllReduceBytes * (64 + 8 + 8));
  model.recipe.clip_norm = 1;
  CHECK(bytes() == kAllReduceBytes * (64 + 8 + 8 + 1));
}

}  // namespace

}  // namespace soybean
