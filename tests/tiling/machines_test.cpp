// What the planner chooses beside splits: devices, shares, stages and what is kept.

#include <algorithm>
#include <string>
#include <vector>

#include "tests/support/catch.h"
#include "tests/support/samples.h"
#include "tiling/lower/lower.h"
#include "tiling/plan/keeping.h"
#include "tiling/plan/stages.h"
#include "tiling/plan/topology_file.h"
#include "tiling/search/forecast.h"
#include "train/run/choose_model.h"

namespace soybean {
namespace {

/// Equal layers of `width`, with AdamW.
ModelGraphs stack_of(int layers, int width, int batch) {
  std::string list;
  for (int i = 0; i < layers; ++i)
    list += fmt::format("{{type: linear, out: {}, bias: false}}, {{type: tanh}}, ", width);
  return graphs_of(model_from(fmt::format(
      "{{input: [{}], layers: [{}{{type: linear, out: 2}}], train: {{batch: {}, optimizer: {{type: adamw}}}}}}", width,
      list, batch)));
}

/// Devices of these TFLOP/s on one link.
PlanRequest devices_of(const ModelGraphs& graphs, const std::vector<double>& speeds, double bandwidth) {
  Topology topology{"", {}, {{"", static_cast<int>(speeds.size()), bandwidth, 10e-6}}};
  for (const double speed : speeds) topology.each.push_back({DeviceKind::Gpu, speed * 1e12, speed * 50e9, 5e-6});
  topology.processor = topology.each.front();
  const Cuts cuts = topology.cuts(topology.devices());
  return {.cuts = cuts,
          .objective = Objective::Time,
          .machine = topology.machine(cuts),
          .in_parts = graphs.in_parts(),
          .may_idle = true};
}

TEST_CASE("devices of speeds 3, 1 and 1 on a fast link reach 85% of their sum", "[planner]") {
  const ModelGraphs graphs = graphs_of(built_in_model("vgg16"));
  const Workload step = graphs.workload();
  const PlanRequest request = devices_of(graphs, {10, 30, 10}, 200e9);
  const Forecaster forecaster(step, request);
  const Plan plan = make_plan(step, request).plan;
  CHECK(plan.shares == Shares{{1, 3, 1}});
  const Plan single = single_device_plan(step, request);
  CHECK(single.device_ids == std::vector{1});
  CHECK(forecaster.timeline(single).seconds / forecaster.timeline(plan).seconds >= 0.85 * 5 / 3);
}

TEST_CASE("devices that would slow a step are left out, if that is allowed", "[planner]") {
  const ModelGraphs graphs = stack_of(2, 256, 8);
  PlanRequest request = devices_of(graphs, {10, 10, 20, 10}, 1e8);
  const Plan plan = make_plan(graphs.workload(), request).plan;
  CHECK(plan.device_ids == std::vector{2});
  CHECK(plan.devices() == 4);
  request.may_idle = false;
  CHECK(make_plan(graphs.workload(), request).plan.devices_used() == 4);
  request.may_idle = true;
  request.objective = Objective::Bytes;
  const Plan fewest = make_plan(graphs.workload(), request).plan;
  CHECK((fewest.devices_used() == 4 && fewest.stages() == 1 && fewest.shares.empty()));
}

TEST_CASE("a deep model on a slow link gets stages, and the faster device the longer one", "[planner]") {
  const ModelGraphs graphs = stack_of(24, 4096, 16384);
  const Workload step = graphs.workload();
  const PlanRequest request = devices_of(graphs, {20, 10}, 6e8);
  const Forecaster forecaster(step, request);
  const Plan plan = make_plan(step, request).plan;
  REQUIRE(plan.stages() == 2);
  const auto first_stage = std::ranges::count(plan.splits, Split{placed_on(0)});
  CHECK((first_stage >= 31 && first_stage <= 34));
  for (const Strategy baseline : kBaselines)
    CHECK(forecaster.timeline(plan).seconds < forecaster.timeline(fixed_plan(step, request, baseline)).seconds);
}

TEST_CASE("the order in which unlike devices are listed does not change a pipeline's time", "[planner]") {
  const ModelGraphs graphs = stack_of(24, 4096, 16384);
  const Workload step = graphs.workload();
  std::vector<double> seconds;
  for (const std::vector<double>& speeds : {std::vector{20.0, 10.0}, {10.0, 20.0}}) {
    const PlanRequest request = devices_of(graphs, speeds, 6e8);
    const Plan plan = make_plan(step, request).plan;
    CHECK(StageNumbers(plan).of_device(speeds[0] > speeds[1] ? 0 : 1) == 0);
    seconds.push_back(Forecaster(step, request).timeline(plan).seconds);
  }
  CHECK(seconds[0] == Approx(seconds[1]).epsilon(1e-3));
}

TEST_CASE("a fast device that is short of memory takes the last stage, and still its share", "[planner]") {
  const ModelGraphs graphs = stack_of(48, 4096, 1 << 16);
  PlanRequest request = devices_of(graphs, {20, 10}, 2.5e8);
  request.in_parts = {};
  const Workload parts = graphs.in_parts()(8);
  const Forecaster forecaster(parts, request);
  Plan first = make_plan(parts, request).plan;
  REQUIRE(first.stages() == 2);
  const double free = forecaster.timeline(first).seconds;
  first.in_flight = 0;
  request.memory_limit = forecaster.footprint(first).bytes * 3 / 4;
  const Plan plan = make_plan(parts, request).plan;
  CHECK((StageNumbers(plan).of_device(0) == 1 && plan.recomputed.empty()));
  CHECK(forecaster.timeline(plan).seconds < 1.15 * free);
}

TEST_CASE("a stage that cannot hold its share of the work is filled to its limit", "[planner]") {
  const ModelGraphs graphs = stack_of(64, 2048, 2048);
  const Workload step = graphs.workload();
  PlanRequest request = devices_of(graphs, {10, 10}, 1e8);
  const int64_t whole = Forecaster(step, request).footprint(single_device_plan(step, request)).lasting[0];
  request.device_limits = {whole * 11 / 10, whole / 2};
  const Plan plan = make_plan(step, request).plan;
  REQUIRE(plan.stages() == 2);
  const int64_t held = Forecaster(step, request).footprint(plan).per_device[1];
  CHECK((held <= whole / 2 && held > whole / 2 * 94 / 100));
}

/// A language model whose head reads its embedding's table.
ModelGraphs tied_gpt() {
  return graphs_of(model_from(
      "{config: {model_type: gpt2, vocab_size: 32768, n_positions: 256, n_embd: 512, n_layer: 24, n_head: 8}, "
      "context: 256, train: {batch: 16}}"));
}

TEST_CASE("on a slow link a tied table stays in one stage, and only its rows travel", "[planner]") {
  const ModelGraphs graphs = tied_gpt();
  const Workload step = graphs.workload();
  const PlanRequest request = devices_of(graphs, {1, 1}, 2e7);
  const Forecaster forecaster(step, request);
  const Plan plan = make_plan(step, request).plan;
  const std::set<int> tied = groups_tied_to_last_product(*forecaster.step_of(plan).graph);
  REQUIRE((plan.stages() == 2 && tied.size() == 1));
  CHECK(StageNumbers(plan).of_group(*tied.begin()) == 1);
  CHECK(predict_traffic(forecaster.step_of(plan), plan).total < int64_t{32768} * 512 * 4);
}

TEST_CASE("the estimate of a pipeline counts a tied table's copies as its program does", "[planner]") {
  const ModelGraphs graphs = tied_gpt();
  const PlanRequest request = devices_of(graphs, {1, 1}, 1e8);
  const Plan plan = fixed_plan(graphs.workload(), request, {Strategy::Kind::Pipeline});
  const Workload step = Forecaster(graphs.workload(), request).step_of(plan);
  REQUIRE(mirrored_parameters(*step.graph, plan).size() == 1);
  // The estimate sends an activation once for each of its readers.
  const double excess = PlanCost(step, plan).total(plan) - static_cast<double>(predict_traffic(step, plan).total);
  CHECK((excess >= 0 && excess <= 16 * 256 * 512 * 4));
}

TEST_CASE("even stages idle no longer than under 1F1B, and hold no more micro-batches", "[planner]") {
  constexpr int kStages = 4;
  const ModelGraphs graphs = stack_of(32, 4096, 16384);
  const PlanRequest request = devices_of(graphs, {10, 10, 10, 10}, 1e15);
  const Forecaster forecaster(graphs.workload(), request);
  const Plan plan = fixed_plan(graphs.workload(), request, {Strategy::Kind::Pipeline});
  REQUIRE((plan.stages() == kStages && plan.microbatches == 16));
  const Workload step = forecaster.step_of(plan);
  Plan alone = single_device_plan(step, request);
  alone.microbatches = plan.microbatches;
  CHECK(forecaster.timeline(plan).seconds <=
        1.02 * forecaster.timeline(alone).seconds / kStages * (16 + kStages - 1) / 16);

  const Program program = lower(*step.graph, plan, programs_of(step, plan).front().passes);
  CHECK(program.bytes_per_step() == predict_traffic(step, plan).total);
  std::vector<size_t> ends(plan.microbatches);
  const std::vector<Instruction>& instructions = program.devices.front().instructions;
  for (size_t at = 0; at < instructions.size(); ++at) ends[instructions[at].pass] = at;
  for (size_t at = 0; at < instructions.size(); ++at)
    REQUIRE((instructions[at].pass < kStages || ends[instructions[at].pass - kStages] < at));
}

TEST_CASE("with memory to spare, a pipeline idles less than even stages must", "[planner]") {
  const ModelGraphs graphs = stack_of(64, 4096, 16384);
  const Workload step = graphs.workload();
  const PlanRequest request = devices_of(graphs, {10, 10}, 2e9);
  const Forecaster forecaster(step, request);
  Plan even = fixed_plan(step, request, {Strategy::Kind::Pipeline});
  even.in_flight = 8;
  Plan staggered = even;
  place_stages(*forecaster.step_of(even).graph, {.cuts = 1, .staggered_for = static_cast<int>(even.microbatches)},
               staggered);
  CHECK(std::ranges::count(staggered.splits, Split{placed_on(0)}) >
        std::ranges::count(even.splits, Split{placed_on(0)}));
  CHECK(forecaster.timeline(staggered).seconds < 0.98 * forecaster.timeline(even).seconds);
}

TEST_CASE("ever lower limits are met, and each arena keeps to them", "[planner]") {
  const ModelGraphs graphs = stack_of(16, 256, 16384);
  const Workload step = graphs.workload();
  for (const bool adds_microbatches : {true, false}) {
    PlanRequest request = devices_of(graphs, {10, 10, 10, 10}, 20e9);
    if (!adds_microbatches) request.in_parts = {};
    const Forecaster forecaster(step, request);
    const int64_t free = forecaster.footprint(make_plan(step, request).plan).bytes;
    bool saved = false;
    for (const int64_t percent : {90, 75, 65}) {
      request.memory_limit = free * percent / 100;
      const Plan plan = make_plan(step, request).plan;
      CAPTURE(adds_microbatches, percent);
      std::vector<Program> programs;
      for (const PassesToLower& each : programs_of(forecaster.step_of(plan), plan))
        programs.push_back(lower(*forecaster.step_of(plan).graph, plan, each.passes));
      for (int device = 0; device < 4; ++device) CHECK(ArenaSize(programs, device).total(1) <= *request.memory_limit);
      saved = saved || (adds_microbatches ? plan.microbatches > 0 : !plan.recomputed.empty());
      CHECK((adds_microbatches || plan.microbatches == 0));
    }
    CHECK(saved);
  }
}

TEST_CASE("a limit that a baseline or the objective of bytes meets is not refused", "[planner]") {
  for (uint64_t seed = 0; seed < 6; ++seed) {
    const ModelGraphs graphs = graphs_of(random_model(seed, 4));
    const Workload step = graphs.workload();
    PlanRequest request = devices_of(graphs, {10, 10, 10, 10}, 1e9);
    const Forecaster forecaster(step, request);
    int64_t least = forecaster.footprint(make_plan(step, {request.cuts}).plan).bytes;
    for (const Strategy baseline : kBaselines)
      least = std::min(least, forecaster.footprint(fixed_plan(step, request, baseline)).bytes);
    request.memory_limit = least;
    CAPTURE(seed);
    CHECK(forecaster.footprint(make_plan(step, request).plan).bytes <= least);
  }
}

TEST_CASE("the estimate for a large machine's pipeline is that of its fullest stage", "[planner]") {
  const ModelGraphs graphs = stack_of(2, 512, 1);
  const PlanRequest request{{131}};
  const Plan plan = fixed_plan(graphs.workload(), request, {Strategy::Kind::Pipeline});
  CHECK(Forecaster(graphs.workload(), request).footprint(plan).bytes >= int64_t{3} * 512 * 512 * 4);
}

TEST_CASE("the device with more memory keeps more of the state, whichever is faster", "[planner]") {
  const ModelGraphs graphs = stack_of(8, 2048, 16384);
  const Workload step = graphs.workload();
  PlanRequest request = devices_of(graphs, {20, 10}, 200e9);
  request.device_limits = {int64_t{4} << 30U, int64_t{12} << 30U};
  const Plan plan = make_plan(step, request).plan;
  CHECK(plan.shares == Shares{{2, 1}});
  CHECK(plan.state_shares == Shares{{1, 3}});
  const Footprint footprint = Forecaster(step, request).footprint(plan);
  CHECK(footprint.lasting[0] < footprint.lasting[1]);
  request.device_limits[1] = 0;
  CHECK(make_plan(step, request).plan.state_shares.empty());
}

}  // namespace
}  // namespace soybean
