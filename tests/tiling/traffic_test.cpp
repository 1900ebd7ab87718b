#include "tiling/cost/traffic.h"

#include <set>

#include "models/classifier.h"
#include "tests/support/catch.h"
#include "tests/support/samples.h"
#include "tiling/lower/lower.h"
#include "tiling/plan/baselines.h"

namespace soybean {
namespace {

/// The bytes of a program's transfers, each put to the slowest tier that it crosses.
std::vector<int64_t> lowered_bytes_per_tier(const Program& program) {
  std::vector<int64_t> bytes(program.tiers.size());
  for (int device = 0; device < std::ssize(program.devices); ++device) {
    for (const Instruction& instruction : program.devices[device].instructions) {
      if (const auto* exchange = std::get_if<SendRecv>(&instruction.action)) {
        for (const SendRecv::Message& message : exchange->sends)
          bytes[parting_cut(program.tiers, device, message.peer)] += element_bytes(instruction.type) * message.count;
      } else if (const auto* collective = std::get_if<Collective>(&instruction.action)) {
        for (const int peer : collective->group) {
          if (peer == device) continue;
          bytes[parting_cut(program.tiers, device, peer)] +=
              instruction.bytes_sent() / (std::ssize(collective->group) - 1);
        }
      }
    }
  }
  return bytes;
}

TEST_CASE("the formula gives the bytes of the lowered program at every tier", "[tiling]") {
  constexpr std::array kDevices = {2, 3, 4, 5, 6, 8, 9, 12, 16};
  for (uint64_t seed = 0; seed < 360; ++seed) {
    const Model model = seed % 7 < 3 ? random_branched_model(seed, 7) : random_model(seed, 4);
    const Network network = build_network(define_classifier(model), model.recipe, {Mode::Training, model.recipe.batch},
                                          seed % 4 == 1 ? ElementType::BFloat16 : ElementType::Float32);
    const Cuts cuts = factor_devices(kDevices[seed % kDevices.size()]);
    Plan plan = seed % 10 == 0 ? model_parallel_plan(*network.graph, cuts)
                               : (seed % 5 < 2 ? random_plan : random_mixed_plan)(*network.graph, cuts, seed);
    for (size_t cut = 0; cut < cuts.size(); ++cut) plan.alike.push_back(cut > 0 && Random(seed).below(cut, 2) == 0);
    const Program program = lower(*network.graph, plan);
    const Traffic traffic = predict_traffic(*network.graph, plan);
    CAPTURE(seed);
    CHECK(traffic.total == program.bytes_per_step());
    std::vector<int64_t> per_tier;
    for (size_t cut = 0; cut < cuts.size(); ++cut)
      (plan.ownership().alike[cut] ? per_tier.back() : per_tier.emplace_back()) += traffic.per_cut[cut];
    CHECK(per_tier == lowered_bytes_per_tier(program));
  }
}

TEST_CASE("data parallelism sends the parameters twice over the slowest cut", "[tiling]") {
  const Network network = build_network(built_in_model("alexnet"), 3);
  const int64_t twice = int64_t{2} * 4 * 61'100'840;
  CHECK(predict_traffic(*network.graph, data_parallel_plan(*network.graph, {2, 2, 2})).per_cut ==
        std::vector{twice, 2 * twice, 4 * twice});
}

TEST_CASE("ResNet-50 under data parallelism on alike links makes at most 250 transfers", "[tiling]") {
  const Network network = build_network(built_in_model("resnet50"), 128);
  Plan plan = data_parallel_plan(*network.graph, {2, 2, 2});
  plan.alike = {false, true, true};
  const Program program = lower(*network.graph, plan);
  for (const DeviceProgram& device : program.devices) CHECK(device.transfers() <= 250);
}

TEST_CASE("frozen layers cost no gradient and no traffic", "[tiling]") {
  Model model = built_in_model("alexnet");
  model.recipe.frozen = {"features.*", "classifier.1", "classifier.4.*"};
  const Network network = build_network(model, 4);
  CHECK(predict_traffic(*network.graph, data_parallel_plan(*network.graph, {2})).total == 2 * 4 * (4096 * 1000 + 1000));
  CHECK(network.graph->groups().front().nodes.size() == 1);
}

std::set<CollectiveKind> collectives_of(const std::vector<std::vector<std::string>>& splits, const Cuts& cuts) {
  const Network network = build_network(model_from(R"(
input: [8]
layers: [{type: linear, out: 8, bias: false}, {type: linear, out: 8, bias: false}]
)"),
                                        8);
  Plan plan{cuts, {}};
  for (const std::vector<std::string>& names : splits) {
    const IndexSpace& space = network.graph->groups()[plan.splits.size()].indices;
    Split& split = plan.splits.emplace_back();
    for (const std::string& name : names) split.push_back(space.find(name));
  }
  std::set<CollectiveKind> found;
  const Program program = lower(*network.graph, plan);
  for (const Instruction& instruction : program.devices[0].instructions) {
    CHECK_FALSE(std::holds_alternative<SendRecv>(instruction.action));
    if (const auto* collective = std::get_if<Collective>(&instruction.action)) found.insert(collective->kind);
  }
  return found;
}

TEST_CASE("lowering recognises each collective", "[tiling]") {
  using enum CollectiveKind;
  CHECK(collectives_of({{"n", "n"}, {"n", "n"}, {"n", "n"}}, {2, 2}) == std::set{ReduceScatter, AllGather});
  CHECK(collectives_of({{"k", "k"}, {"k", "k"}, {"n", "n"}}, {2, 2}) == std::set{ReduceScatter, AllGather, AllToAll});
  CHECK(collectives_of({{"c"}, {"k"}, {"n"}}, {4}) == std::set{AllReduce, AllToAll});
}

TEST_CASE("one device copies nothing and reuses memory", "[tiling]") {
  const Network network = build_network(built_in_model("vgg16"), 8);
  const DeviceProgram program = lower(*network.graph, data_parallel_plan(*network.graph, {})).devices.at(0);
  for (const Instruction& instruction : program.instructions) CHECK_FALSE(instruction.kernels().empty());
  int64_t unshared = 0;
  for (const int value : network.graph->tensors_of(TensorKind::Value))
    unshared += 4 * volume(network.graph->tensor(value).shape);
  CHECK(program.region_bytes(Region::Scratch) < unshared / 5);
}

TEST_CASE("a bias is fused into its producer only where the sum is whole", "[tiling]") {
  const Network network =
      build_network(model_from("{input: [8], layers: [{name: fc, type: linear, out: 8}, {type: relu}]}"), 8);
  const auto labels = [&](const char* index) {
    Plan plan = model_parallel_plan(*network.graph, {2});
    plan.splits[0] = {network.graph->groups()[0].indices.find(index)};
    std::set<std::string> found;
    const Program program = lower(*network.graph, plan);
    for (const Instruction& instruction : program.devices[0].instructions) found.insert(instruction.label);
    return found;
  };
  CHECK(labels("k").contains("fc linear + bias + relu"));
  CHECK(labels("k").contains("fc linear dw + sgd"));
  CHECK(labels("c").contains("fc linear"));
  CHECK(labels("c").contains("fc bias + relu"));
}

TEST_CASE("under data parallelism no kernel waits for a transfer, and optimizer state is shared out", "[tiling]") {
  const Network network = build_network(built_in_model("alexnet"), 32);
  const DeviceProgram program = lower(*network.graph, data_parallel_plan(*network.graph, {2, 2})).devices.at(1);
  for (const Instruction& instruction : program.instructions) {
    if (instruction.lane == Lane::Compute) CHECK(instruction.wait == -1);
  }
  CHECK(static_cast<double>(program.region_bytes(Region::Persistent)) < 1.26 * 4 * 61'100'840);
}

}  // namespace
}  // namespace soybean
