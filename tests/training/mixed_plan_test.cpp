// Plans with stages, shares, shards, recomputation and idle devices, against one worker.

#include <algorithm>
#include <string>
#include <vector>

#include "ops/ops.h"
#include "tests/support/backend_under_test.h"
#include "tests/support/catch.h"
#include "tests/support/share.h"
#include "tests/training/small_run.h"
#include "tiling/cost/traffic.h"
#include "tiling/lower/lower.h"
#include "tiling/plan/baselines.h"
#include "tiling/plan/keeping.h"

namespace soybean {
namespace {

/// A batch of 7, and a last one of 4.
SmallModel tied_and_clipped() {
  return {R"(
input: [12]
init: kaiming
layers:
  - {name: first, type: linear, out: 12}
  - {type: tanh}
  - {type: dropout, p: 0.2}
  - {type: linear, out: 15}
  - {type: sigmoid}
  - {type: linear, out: 12}
  - {type: dropout, p: 0.3}
  - {type: tanh}
  - {name: again, type: linear, out: 12, tie: first}
train: {batch: 7, clip_norm: 0.3, optimizer: {type: sgd, lr: 0.1}}
)",
          18};
}

/// Its second batch norm is fused with the SiLU after it.
SmallModel normed() {
  return {R"(
input: [2, 6, 5]
init: kaiming
layers:
  - {type: conv, out: 5, kernel: 3, padding: 1, bias: false}
  - {type: batch_norm}
  - {type: dropout, p: 0.2}
  - {type: conv, out: 4, kernel: 3, bias: false}
  - {name: norm, type: batch_norm}
  - {name: gate, type: sigmoid}
  - {type: multiply, from: [norm, gate]}
  - {type: flatten}
  - {type: linear, out: 3}
train: {batch: 7, microbatches: 3, optimizer: {type: sgd, lr: 0.05}}
)",
          18};
}

int64_t count_labels(const Program& program, const std::string& part) {
  int64_t count = 0;
  for (const DeviceProgram& device : program.devices) {
    count += std::ranges::count_if(device.instructions,
                                   [&](const Instruction& own) { return own.label.find(part) != std::string::npos; });
  }
  return count;
}

TEST_CASE("random plans that mix every choice give the one-worker run", "[same-run]") {
  const std::vector<int> counts = worker_counts_under_test();
  for (const SmallModel& small : {tied_and_clipped(), normed()}) {
    const ModelGraphs graphs = graphs_of(small.model);
    const SmallRun reference = small.run(data_parallel_plan(*graphs.planned().graph, {}), make_cpu_backend(1, 1));
    int with_everything = 0;
    for (uint64_t seed = 0; seed < 48; ++seed) {
      const int workers = counts[1 + seed % (counts.size() - 1)];
      const Plan plan = plan_freely(graphs, workers, {Strategy::Kind::Random, seed});
      CAPTURE(seed, workers);
      if (is_in_share(seed)) check_same_run(small.run(plan, make_backend_under_test(workers)), reference);
      with_everything += static_cast<int>(plan.stages() > 1 && !plan.sharded.empty() && !plan.recomputed.empty());
    }
    CHECK(with_everything >= 3);
  }
}

TEST_CASE("micro-batches are added only where samples stay apart", "[same-run]") {
  CHECK(graphs_of(tied_and_clipped().model).in_parts());
  CHECK_FALSE(graphs_of(normed().model).in_parts());
  const auto loss_of = [](auto make) {
    const auto model = [=](Builder& builder) {
      builder.loss(make(linear(builder.input("x", {3}), builder.parameter("w", {3, 3}, 1))));
    };
    return ModelGraphs(model, {.batch = 4}).in_parts() != nullptr;
  };
  CHECK(loss_of([](Tensor y) { return mean(tanh(y)); }));
  const auto count = [](Tensor y) { return ops::number_like(y, 3); };
  CHECK(loss_of([&](Tensor y) { return scale(ops::divide(mean(y), count(y)), 0.25); }));
  CHECK(loss_of([&](Tensor y) { return ops::minus(ops::times(count(y), mean(y)), mean(tanh(y))); }));
  CHECK_FALSE(loss_of([&](Tensor y) { return ops::divide(count(y), scale(mean(y), 2)); }));
  CHECK_FALSE(loss_of([](Tensor y) { return ops::times(mean(y), ops::detach(mean(y))); }));
  CHECK_FALSE(loss_of([&](Tensor y) { return ops::maximum(scale(mean(y), 2), count(y)); }));
  CHECK_FALSE(loss_of([](Tensor y) { return mean(ops::times(y, scale(mean(y), 2))); }));
  CHECK_FALSE(loss_of([](Tensor y) { return ops::reshape(ops::sum(y, {0, 1}), {}); }));
  CHECK_FALSE(loss_of([](Tensor y) { return mean(ops::permute(y, {1, 0})); }));
  CHECK_FALSE(loss_of([](Tensor y) { return tanh(mean(y)); }));
  CHECK_FALSE(loss_of([](Tensor y) { return mean(ops::minus(y, ops::mean(y, {0}))); }));
  CHECK_FALSE(loss_of([](Tensor y) { return mean(linear(y, y)); }));
  CHECK_FALSE(loss_of([](Tensor y) { return mean(ops::softmax(y, 0)); }));
}

TEST_CASE("recomputing everything changes no bit, and moves running statistics once", "[same-run]") {
  const SmallModel small = normed();
  const ModelGraphs graphs = graphs_of(small.model);
  const Graph& graph = *graphs.planned().graph;
  const Plan plain = data_parallel_plan(graph, {2});
  Plan again = plain;
  for (int group = 0; group < std::ssize(graph.groups()); ++group) again.recomputed.insert(group);
  REQUIRE(count_labels(lower(graph, again), "recomputed dropout") == 2);
  REQUIRE(count_labels(lower(graph, again), "recomputed batch_norm moments") == 4);
  CHECK(count_labels(lower(graph, plain), "batch_norm + multiply") == 4);

  const SmallRun first = small.run(plain, make_backend_under_test(2));
  const SmallRun second = small.run(again, make_backend_under_test(2));
  CHECK(first.losses == second.losses);
  REQUIRE(first.updates.contains("norm.running_var"));
  for (const auto& [name, update] : first.updates) CHECK(update.values == second.updates.at(name).values);
}

TEST_CASE("a weight that is tied across stages is summed once a step", "[same-run]") {
  const SmallModel small = tied_and_clipped();
  ModelGraphs graphs = graphs_of(small.model);
  const Plan plan = plan_freely(graphs, 2, {Strategy::Kind::Pipeline});
  graphs.follow(plan);
  REQUIRE(plan.microbatches == 7);
  REQUIRE(mirrored_parameters(*graphs.planned().graph, plan).size() == 1);
  // The matrix both ways and the norm, beside each sample's activation of 12 or 15 numbers and its gradient.
  const int64_t activations = predict_traffic(graphs.workload(), plan).total / 4 - 2 * 144 - 2;
  CHECK((activations == 7 * 2 * 12 || activations == 7 * 2 * 15));
  check_same_run(small.run(plan, make_backend_under_test(2)), small.reference());
}

TEST_CASE("a pipeline evaluates a batch in one program, or without the room in smaller pieces", "[same-run]") {
  // Only evaluation gives the scores, which are then far larger than all else.
  const SmallModel small = {
      "{input: [2], layers: [{type: linear, out: 2}, {type: tanh}, {type: linear, out: 2}, "
      "{type: tanh}, {type: linear, out: 900}], train: {batch: 32}}",
      32};
  ModelGraphs graphs = graphs_of(small.model);
  const Plan plan = plan_freely(graphs, 2, {Strategy::Kind::Pipeline});
  graphs.follow(plan);
  REQUIRE(plan.microbatches == 8);
  const auto evaluated = [&](int64_t limit) {
    Runner runner(graphs, plan, only(make_cpu_backend(2, 1)), {.memory_limit = [=](int /*worker*/) { return limit; }});
    runner.prepare({{Mode::Evaluation, 32}});
    load_weights(small.weights, runner.executor());
    const double loss = evaluate(runner, *small.data, {.loss = small.model.loss}).value().loss;
    const Program& program = runner.executor().program(0);
    return std::tuple(program.first_samples.size(), program.devices[0].inputs.at(0).box[0].size(), loss);
  };
  const auto [passes, samples, loss] = evaluated(int64_t{1} << 30U);
  CHECK((passes == 8 && samples == 4));
  for (const auto& [rows_of_scores, expected] : {std::pair(32, 4), {6, 1}}) {
    const auto [fewer_passes, fewer_samples, same_loss] = evaluated(int64_t{rows_of_scores} * 900 * 4);
    CHECK((fewer_passes == 1 && fewer_samples == expected));
    CHECK(same_loss == Approx(loss).epsilon(1e-6));
  }
}

TEST_CASE("devices that a plan leaves idle change nothing", "[same-run]") {
  const SmallModel small = tied_and_clipped();
  const ModelGraphs graphs = graphs_of(small.model);
  for (const std::vector<int>& device_ids : {std::vector{2}, {1, 3}, {0, 2, 3}}) {
    for (const Strategy::Kind kind : {Strategy::Kind::Fsdp, Strategy::Kind::Pipeline}) {
      Plan plan = plan_freely(graphs, static_cast<int>(device_ids.size()), {kind});
      plan.offered = 4;
      plan.device_ids = device_ids;
      CAPTURE(device_ids);
      check_same_run(small.run(plan, make_backend_under_test(4)), small.reference());
    }
  }
}

}  // namespace
}  // namespace soybean
