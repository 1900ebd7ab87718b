#include "tiling/search/planner.h"

#include "engine/core/error.h"
#include "tests/support/catch.h"
#include "tests/support/samples.h"
#include "tests/training/small_run.h"
#include "tiling/cost/group_memory.h"
#include "tiling/plan/baselines.h"
#include "tiling/plan/topology_file.h"
#include "tiling/report/explain.h"
#include "tiling/search/forecast.h"
#include "tiling/search/search.h"

namespace soybean {
namespace {

PlanRequest least_time(const std::string& topology_name, int devices) {
  const Topology topology = read_topology(topology_name);
  const Cuts cuts = topology.cuts(devices);
  return {cuts, {}, Search::Auto, Objective::Time, topology.machine(cuts)};
}

TEST_CASE("auto is never slower than a baseline, and always gives the same plan", "[planner]") {
  for (const char* topology : {"pcie-8", "nvlink-8", "ethernet-2x4", "cpu"}) {
    for (uint64_t seed = 0; seed < 8; ++seed) {
      const Model model = seed == 0 ? built_in_model("alexnet") : random_model(seed, 4);
      const Network network = build_network(model, model.recipe.batch);
      const PlanRequest request = least_time(topology, std::array{8, 3, 6, 2}[seed % 4]);
      const Forecaster forecaster(*network.graph, request);
      const Plan plan = make_plan(*network.graph, request).plan;
      CAPTURE(topology, seed);
      CHECK(plan == make_plan(*network.graph, request).plan);
      for (const Strategy baseline : kBaselines) {
        CHECK(forecaster.timeline(plan).seconds <=
              forecaster.timeline(fixed_plan(*network.graph, request, baseline)).seconds);
      }
    }
  }
}

TEST_CASE("the time objective spares the slow link, even at the price of more bytes", "[planner]") {
  const Network network = build_network(built_in_model("mlp"), 8192);
  PlanRequest request = least_time("ethernet-2x4", 8);
  const Traffic fastest = predict_traffic(*network.graph, make_plan(*network.graph, request).plan);
  request.objective = Objective::Bytes;
  const Traffic fewest = predict_traffic(*network.graph, make_plan(*network.graph, request).plan);
  CHECK(fastest.per_cut[0] <= fewest.per_cut[0]);
  CHECK(fastest.total >= fewest.total);
  CHECK(fastest.per_cut[0] <
        predict_traffic(*network.graph, data_parallel_plan(*network.graph, request.cuts)).per_cut[0]);
}

TEST_CASE("the search plans around a pinned layer", "[planner]") {
  const Network network = build_network(built_in_model("alexnet"), 256);
  const Graph& graph = *network.graph;
  PlanRequest request{{2, 2}};
  const Plan free = make_plan(graph, request).plan;
  request.pins[0] = split_from_words(graph, 0, {"height", "Output_Channels"}, request.cuts);
  const Plan pinned = make_plan(graph, request).plan;
  CHECK(split_in_words(graph, pinned, 0) == "height 2 × output channels 2");

  Plan patched = free;
  patched.splits[0] = pinned.splits[0];
  CHECK(predict_traffic(graph, pinned).total < predict_traffic(graph, patched).total);
  CHECK_FAILS(InputError, "did you mean 'height'?", split_from_words(graph, 0, {"hieght"}, {2}));
  CHECK_FAILS(InputError, "8 devices have 3 cuts", split_from_words(graph, 0, {"n", "k"}, {2, 2, 2}));
}

TEST_CASE("a binding limit gives a dearer plan that fits, and a hopeless one says what is needed", "[planner]") {
  const Network network = build_network(built_in_model("mlp"), 32768);
  const Graph& graph = *network.graph;
  PlanRequest request{{2, 2}};
  const Forecaster forecaster(graph, request);
  const Planned free = make_plan(graph, request);
  REQUIRE(free.optimal);

  request.memory_limit = forecaster.footprint(free.plan).bytes;
  CHECK(make_plan(graph, request).optimal);
  request.memory_limit = *request.memory_limit - 1;
  const Planned limited = make_plan(graph, request);
  CHECK_FALSE(limited.optimal);
  CHECK(forecaster.footprint(limited.plan).bytes <= *request.memory_limit);
  CHECK(predict_traffic(graph, limited.plan).total >= predict_traffic(graph, free.plan).total);

  request.memory_limit = 1 << 20;
  CHECK_FAILS(InputError, "no plan fits 1.0 MiB per device; the smallest found needs", make_plan(graph, request));
  CHECK_FAILS(InputError, " holds ", make_plan(graph, request));
}

TEST_CASE("the estimate of memory for large machines is near the real plan's", "[planner]") {
  for (const char* name : {"alexnet", "vgg16", "mlp"}) {
    const Network network = build_network(built_in_model(name), 256);
    const PlanRequest request{factor_devices(16)};
    const Plan plan = make_plan(*network.graph, {request.cuts, {}, Search::Recursive}).plan;
    const auto real = static_cast<double>(Forecaster(*network.graph, request).footprint(plan).bytes);
    CAPTURE(name);
    CHECK(std::abs(static_cast<double>(GroupMemory(*network.graph, plan).footprint(1).bytes) / real - 1) < 0.25);
  }
}

TEST_CASE("a classifier of 100,003 classes trains under a limit that data parallelism exceeds", "[huge]") {
  const SmallModel huge(R"(
input: [512]
layers: [{name: classifier, type: linear, out: 100003}]
train: {batch: 256, optimizer: {type: sgd, lr: 0.001, momentum: 0.9}}
)",
                        256);
  const Graph& graph = *huge.network.graph;
  PlanRequest request = least_time("cpu", 4);
  request.memory_limit = int64_t{256} << 20U;
  const Plan plan = make_plan(graph, request).plan;
  CHECK(predict_traffic(graph, plan).total < 10'000'000);
  CHECK_FAILS(InputError, "the data plan needs",
              require_fit(graph, data_parallel_plan(graph, plan.cuts), request, "data"));
  {
    const ModelGraphs graphs = graphs_of(huge.model);
    Runner runner(graphs, plan, only(make_cpu_backend(4, 1)));
    runner.prepare({{Mode::Training, 256}, {Mode::Evaluation, 256}});
    const std::vector<Program> programs = {runner.executor().program(0), runner.executor().program(1)};
    for (int worker = 0; worker < 4; ++worker) {
      CHECK(ArenaSize(programs, worker).total(1) <= Forecaster(graph, request).footprint(plan).bytes);
    }
  }
  check_same_run(huge.run(plan, make_cpu_backend(4, 1)), huge.run(data_parallel_plan(graph, {}), make_cpu_backend(1)));
}

}  // namespace
}  // namespace soybean
