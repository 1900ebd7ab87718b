#include "tiling/search/search.h"

#include <cmath>

#include "models/classifier.h"
#include "tests/support/catch.h"
#include "tests/support/samples.h"
#include "tiling/plan/baselines.h"
#include "tiling/search/planner.h"

namespace soybean {
namespace {

/// Bytes per step from an independent search, in which each layer makes one split and the loss is split by batch.
struct Target {
  const char* model;
  int64_t batch;
  int devices;
  int64_t data;
  int64_t owt;
  int64_t recursive;
  int64_t exact;
};

constexpr std::array<Target, 8> kTargets = {{
    {"alexnet", 32, 2, 488'806'720, 24'342'016, 23'331'136, 23'331'136},
    {"alexnet", 256, 6, 2'444'033'600, 278'752'416, 182'566'272, 182'566'272},
    {"alexnet", 256, 8, 3'421'647'040, 389'656'064, 244'641'984, 244'576'448},
    {"alexnet", 8, 8, 3'421'647'040, 146'157'760, 51'228'352, 47'097'536},
    {"vgg16", 8, 2, 1'106'860'352, 119'879'424, 80'978'752, 80'978'752},
    {"vgg16", 8, 8, 7'748'022'464, 838'987'968, 396'658'368, 359'630'528},
    {"vgg16", 256, 8, 7'748'022'464, 1'302'916'608, 975'974'592, 975'909'056},
    {"mlp", 8192, 8, 15'034'220'544, 11'744'051'200, 6'443'040'768, 5'503'516'672},
}};

Planned fewest_bytes(const Graph& graph, int devices, Strategy::Kind kind, Search search = Search::Auto) {
  return make_plan(graph, {factor_devices(devices), {kind}, search});
}

TEST_CASE("plans meet the independent byte counts", "[search]") {
  for (const Target& target : kTargets) {
    const Network network = build_network(built_in_model(target.model), target.batch);
    const auto bytes = [&](Strategy::Kind kind, Search search = Search::Auto) {
      return predict_traffic(*network.graph, fewest_bytes(*network.graph, target.devices, kind, search).plan).total;
    };
    CAPTURE(target.model, target.batch, target.devices);
    CHECK(bytes(Strategy::Kind::Data) == target.data);
    CHECK(bytes(Strategy::Kind::Owt) == target.owt);
    CHECK(bytes(Strategy::Kind::Auto, Search::Recursive) * 1000 <=
          target.recursive * (target.devices == 2 ? 1005 : 1080));
    CHECK(bytes(Strategy::Kind::Auto) * 1000 <= target.exact * 1005);
  }
}

/// The fewest bytes of any legal plan, by trying them all; nothing if there are too many.
std::optional<int64_t> brute_force(const Graph& graph, const Cuts& cuts, int64_t most = 6000) {
  std::vector<std::vector<Split>> choices;
  int64_t count = 1;
  for (const Group& group : graph.groups()) {
    choices.push_back(legal_splits(group.indices, cuts, {}, std::vector<bool>(cuts.size(), true)));
    count *= std::ssize(choices.back());
    if (count > most) return std::nullopt;
  }
  int64_t least = std::numeric_limits<int64_t>::max();
  for (int64_t number = 0; number < count; ++number) {
    Plan plan{cuts, {}};
    int64_t digits = number;
    for (const std::vector<Split>& splits : choices) {
      plan.splits.push_back(splits[digits % std::ssize(splits)]);
      digits /= std::ssize(splits);
    }
    least = std::min(least, predict_traffic(graph, plan).total);
  }
  return least;
}

TEST_CASE("on small random chains, the exact search equals brute force and the others are near it", "[search]") {
  for (const auto& [devices, depth] : {std::pair{2, 4}, {3, 4}, {4, 2}, {6, 2}, {8, 2}, {12, 2}}) {
    int checked = 0;
    for (uint64_t seed = 0; checked < 6; ++seed) {
      const Model model = random_model(seed, depth);
      const Network network = build_network(model, model.recipe.batch);
      const Cuts cuts = factor_devices(devices);
      const std::optional<int64_t> least = brute_force(*network.graph, cuts);
      if (!least) continue;
      ++checked;
      CAPTURE(devices, seed);
      const PlanCost cost(*network.graph);
      CHECK(predict_traffic(*network.graph, search_exactly(cost, cuts)).total == *least);
      // The searches that are not exact: within 25% cut by cut, and within 20% once pairs of cuts are solved again.
      const Plan recursive = search_recursively(cost, cuts);
      CHECK(100 * predict_traffic(*network.graph, recursive).total <= 125 * *least);
      CHECK(100 * predict_traffic(*network.graph, improve(cost, recursive)).total <=
            (cuts.size() <= 2 ? 100 : 120) * *least);
      if (cuts.size() == 1) CHECK(predict_traffic(*network.graph, recursive).total == *least);
    }
  }
}

TEST_CASE("with a few branches the search equals brute force, series-parallel or not", "[search]") {
  constexpr int kEach = 8;
  std::array<int, 2> checked{};
  for (uint64_t seed = 0; seed < 400 && checked != std::array{kEach, kEach}; ++seed) {
    const Model model = random_branched_model(seed, 4);
    const Network network = build_network(model, model.recipe.batch);
    const PlanCost cost(*network.graph);
    const bool series_parallel = is_series_parallel(cost);
    int& count = checked[series_parallel ? 1 : 0];
    const bool is_chain = cost.edges().size() < network.graph->groups().size();
    const std::optional<int64_t> least =
        is_chain || count == kEach ? std::nullopt : brute_force(*network.graph, {2}, 30'000);
    if (!least) continue;
    ++count;
    const Planned planned = fewest_bytes(*network.graph, 2, Strategy::Kind::Auto);
    CAPTURE(seed);
    CHECK(predict_traffic(*network.graph, planned.plan).total == *least);
    CHECK((series_parallel || !planned.optimal));
  }
  CHECK(checked == std::array{kEach, kEach});
}

TEST_CASE("with tied weights, the search equals brute force", "[search]") {
  const Network network = build_network(model_from(R"(
input: [6]
layers: [{name: a, type: linear, out: 6, bias: false}, {type: linear, out: 6, bias: false, tie: a},
         {type: linear, out: 6, bias: false, tie: a}]
)"),
                                        5);
  for (const Cuts& cuts : {Cuts{3}, Cuts{3, 2}}) {
    const PlanCost cost(*network.graph);
    CHECK(predict_traffic(*network.graph, search_exactly(cost, cuts)).total ==
          brute_force(*network.graph, cuts).value());
  }
}

TEST_CASE("the ResNets are series-parallel", "[search]") {
  for (const char* name : {"resnet18", "resnet50"})
    CHECK(fewest_bytes(*build_network(built_in_model(name), 16).graph, 4, Strategy::Kind::Auto).optimal);
}

TEST_CASE("solving cuts again in pairs improves on the recursive search", "[search]") {
  const Network network = build_network(built_in_model("mlp"), 8192);
  const PlanCost cost(*network.graph);
  const Cuts cuts = factor_devices(16);
  const Plan recursive = search_recursively(cost, cuts);
  CHECK(cost.total(improve(cost, recursive)) < cost.total(recursive));
  CHECK(cost.total(improve(cost, recursive)) >= cost.total(search_exactly(cost, cuts)));
}

TEST_CASE("a plan is called optimal only when the search was exact", "[search]") {
  const Network network = build_network(built_in_model("alexnet-small"), 64);
  CHECK(fewest_bytes(*network.graph, 8, Strategy::Kind::Auto).optimal);
  CHECK_FALSE(fewest_bytes(*network.graph, 8, Strategy::Kind::Auto, Search::Recursive).optimal);
  CHECK_FALSE(fewest_bytes(*network.graph, 64, Strategy::Kind::Auto).optimal);
  CHECK_FALSE(fewest_bytes(*network.graph, 8, Strategy::Kind::Data).optimal);
}

TEST_CASE("a split leaves tiles empty only where no index has room", "[search]") {
  const Network network = build_network(model_from("{input: [2], layers: [{type: linear, out: 3, bias: false}]}"), 1);
  const IndexSpace& space = network.graph->groups()[0].indices;
  CHECK(legal_indices(space, {}, {3, 2, 2}) == std::vector{space.find("k")});
  CHECK(legal_indices(space, {space.find("k")}, {3, 2, 2}) == std::vector{space.find("c")});
  CHECK(legal_indices(space, {space.find("k"), space.find("c")}, {3, 2, 2}) == space.splittable());
}

}  // namespace
}  // namespace soybean
