// That `auto` can be trusted on any machines, and what its times are made of.

#include <algorithm>
#include <string>
#include <vector>

#include "engine/core/error.h"
#include "engine/core/random.h"
#include "tests/support/catch.h"
#include "tests/support/samples.h"
#include "tests/support/thread_job.h"
#include "tiling/lower/lower.h"
#include "tiling/plan/cards.h"
#include "tiling/plan/topology_file.h"
#include "tiling/search/forecast.h"
#include "train/found_topology.h"
#include "train/run/choose_model.h"

namespace soybean {
namespace {

ModelGraphs transformer_of(int layers, int batch, int microbatches) {
  return graphs_of(model_from(fmt::format(
      "{{config: {{model_type: gpt2, n_layer: {}}}, context: 1024, train: {{batch: {}, microbatches: {}}}}}", layers,
      batch, microbatches)));
}

PlanRequest request_on(const Topology& topology, int devices, const ModelGraphs& graphs) {
  const Cuts cuts = topology.cuts(devices);
  return {.cuts = cuts,
          .objective = Objective::Time,
          .machine = topology.machine(cuts),
          .in_parts = graphs.in_parts(),
          .may_idle = true};
}

/// Up to six devices in up to three machines, whose speeds and links are about those that matter to a tiny model.
Topology draw_topology(const Random& random) {
  uint64_t draws = 0;
  const auto below = [&](int64_t bound) { return random.below(draws++, bound); };
  const auto power = [&](double least, int steps) { return least * std::pow(4, below(steps)); };
  std::vector<Processor> devices;
  std::vector<Link> hosts(1 + below(3));
  for (Link& host : hosts) {
    host = {"", static_cast<int>(1 + below(hosts.size() == 3 ? 2 : 3)), power(1e6, 5), power(1e-7, 3)};
    for (int i = 0; i < host.parts; ++i) devices.push_back({DeviceKind::Gpu, power(1e7, 3), power(1e8, 2), 1e-7});
  }
  return join_machines(devices, hosts, Link{"", 1, power(1e4, 6), power(1e-6, 3)});
}

/// The baselines, the hybrids and each device alone.
std::vector<Plan> rivals_of(const Workload& step, const PlanRequest& request) {
  const int devices = device_count(request.cuts);
  std::vector<Strategy> strategies = hybrids_of(devices);
  strategies.insert(strategies.end(), kBaselines.begin(), kBaselines.end());
  std::vector<Plan> plans;
  plans.reserve(strategies.size() + devices);
  for (const Strategy& strategy : strategies) plans.push_back(fixed_plan(step, request, strategy));
  for (int device = 0; device < devices && devices > 1; ++device) {
    Plan& alone = plans.emplace_back(single_device_plan(step, request));
    alone.device_ids = {device};
    alone.set_machine(request.machine.value().among(request.cuts, {device}, {}));
  }
  return plans;
}

TEST_CASE("on drawn machines, auto fits and is as fast as any rival that does, or else none does", "[planner]") {
  int refused = 0;
  int staged = 0;
  for (uint64_t seed = 0; seed < 150; ++seed) {
    CAPTURE(seed);
    const Random random = Random(seed).fork("machines");
    Model model = seed % 3 == 0 ? random_branched_model(seed, 6) : random_model(seed, 8);
    model.recipe.batch = 12;
    model.recipe.microbatches = seed % 4 == 1 ? 3 : 1;
    const ModelGraphs graphs = graphs_of(model);
    const Workload step = graphs.workload();
    const Topology topology = draw_topology(random);
    PlanRequest request = request_on(topology, topology.devices(), graphs);
    const Forecaster forecaster(step, request);
    const int64_t whole = forecaster.footprint(single_device_plan(step, request)).bytes;
    for (int device = 0; device < topology.devices() && seed % 5 != 0; ++device)
      request.device_limits.push_back(whole * (1 + random.fork("memory").below(device, 12)) / 10);
    const auto fits = [&](const Plan& plan) {
      return fit_of(plan, forecaster.whole_footprint(plan), request, 0).fits();
    };

    std::optional<Plan> plan;
    try {
      plan = make_plan(step, request).plan;
    } catch (const NoRoomError&) {
      ++refused;
    }
    const double seconds = plan ? forecaster.timeline(*plan).seconds : std::numeric_limits<double>::infinity();
    for (const Plan& rival : rivals_of(step, request))
      CHECK((!fits(rival) || seconds <= forecaster.timeline(rival).seconds));
    if (!plan) continue;
    CHECK(fits(*plan));
    staged += plan->stages() > 1 ? 1 : 0;
    std::set<int> stages;
    const StageNumbers numbers(*plan);
    for (int group = 0; group < std::ssize(plan->splits); ++group) stages.insert(numbers.of_group(group));
    stages.erase(-1);
    CHECK(std::ssize(stages) == plan->stages());
  }
  CHECK((refused > 0 && refused < 75 && staged > 0));
}

TEST_CASE("each pair of devices has its own link among unlike machines", "[planner]") {
  const Processor card = find_card("rtx-3090")->processor;
  const Topology topology =
      join_machines({card, card, card}, {{"", 2, 8e9, 1e-5}, {"", 1, 8e9, 1e-5}}, Link{"", 1, 1e8, 1e-4});
  REQUIRE(topology.cuts(3) == Cuts{3});
  const Machine machine = topology.machine({3});
  CHECK(machine.between({3}, 0, 1).bandwidth == 8e9);
  // Two cards share their machine's link, unless one is left idle.
  CHECK(machine.between({3}, 1, 2).bandwidth == 5e7);
  CHECK(machine.among({3}, {0, 2}, {2}).crossings[0].bandwidth == 1e8);
  CHECK(machine.among({3}, {0, 1}, {2}).crossings[0].bandwidth == 8e9);
}

TEST_CASE("a card is found by the driver's name, and has a rate for each precision and shape", "[planner]") {
  CHECK(find_card("NVIDIA GeForce RTX 3090 Ti")->processor.name == "rtx-3090-ti");
  CHECK(find_card("RTX 4090") == find_card("NVIDIA GeForce RTX 4090"));
  CHECK(find_card("NVIDIA GeForce RTX 4090 Laptop GPU") == nullptr);
  Processor card = find_card("a100")->processor;
  CHECK((card.rate() == card.flops && card.rate(Work::Kind::Convolution) == card.tf32_flops));
  card.precision = Precision::Bf16;
  CHECK((card.rate() == card.bf16_flops && card.rate(Work::Kind::Attention) < card.rate()));
  const auto reached = [&](int64_t m, int64_t n, int64_t k) {
    const Work work{static_cast<double>(2 * m * n * k), static_cast<double>(2 * (m * n + n * k + m * k))};
    return work.flops / card.seconds(work.of_kind(Work::Kind::Product, m * n)) / card.rate();
  };
  CHECK(reached(8192, 8192, 8192) > 0.95);
  CHECK(reached(512, 512, 4096) < 0.3);
  CHECK(reached(8192, 8192, 16) < 0.2);
}

TEST_CASE("uneven stages idle little more than 1F1B must, and a long pipeline is forecast from its start",
          "[planner]") {
  constexpr int kPasses = 48;
  const ModelGraphs graphs = transformer_of(24, kPasses, kPasses);
  const Workload step = graphs.workload();
  const PlanRequest request = request_on(read_topology("a100"), 4, graphs);
  const Plan plan = fixed_plan(step, request, Strategy::parse("pipeline=4"));
  const Program program = lower(*step.graph, plan, programs_of(step, plan).front().passes);
  const Timeline whole = simulate(program, request.machine.value(), static_cast<int>(plan.splits.size()));
  const Forecast forecast = Forecaster(step, request).of(plan);
  REQUIRE(forecast.footprint.is_partial);
  CHECK(std::abs(forecast.timeline.seconds / whole.seconds - 1) < 0.05);
  CHECK(whole.seconds < 1.2 * pipeline_stretch(4, kPasses) * std::ranges::max(whole.usage, {}, &Usage::busy).busy());
}

TEST_CASE("a network is measured between machines, and assumed within one", "[planner]") {
  const auto link_between = [](const std::vector<std::string>& hosts) {
    auto ranks = ThreadJob::run(hosts, [](const std::shared_ptr<Job>& job) {
      return find_topology(Devices({"cpu:1", 1}, job), true).topology.links.front();
    });
    const Link first = ranks[0].get();
    CHECK(ranks[1].get() == first);
    return first;
  };
  CHECK(link_between({"a", "a"}).name == "1 Gbit/s Ethernet");
  CHECK(link_between({"a", "b"}).name.starts_with("a network of "));
}

}  // namespace
}  // namespace soybean
