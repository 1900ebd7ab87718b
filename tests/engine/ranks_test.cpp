#include "ops/linear/linear.h"
#include "ops/relu/relu.h"
#include "tests/support/catch.h"
#include "tests/support/samples.h"
#include "tests/support/tensor_feed.h"
#include "tests/support/thread_job.h"
#include "tests/training/small_run.h"
#include "tiling/cost/traffic.h"
#include "tiling/lower/lower.h"
#include "tiling/plan/baselines.h"
#include "train/session.h"

namespace soybean {
namespace {

TEST_CASE("random plans over ranks of several workers give the one-worker step", "[engine]") {
  // The last has cuts that do not follow the ranks, so that its collectives mix local and remote members.
  const std::vector<std::pair<int, Cuts>> jobs = {{2, {2, 2}}, {3, {3, 2}}, {5, {5}}, {2, {3, 2}}};
  for (uint64_t seed = 0; seed < 24; ++seed) {
    const Model model = random_model(seed, 5);
    const Network network = build_network(model, model.recipe.batch);
    const auto& [count, cuts] = jobs[seed % jobs.size()];
    const Plan plan = seed < 8 ? data_parallel_plan(*network.graph, cuts) : random_plan(*network.graph, cuts, seed);
    auto ranks = ThreadJob::run(std::vector<std::string>(count, "host"), [&](const std::shared_ptr<Job>& job) {
      return verify_model(model, plan, make_cpu_backend(plan.devices() / job->size(), 1, job), {network, seed}, seed);
    });
    const Verification result = ranks[0].get();
    CAPTURE(seed, result.differences.front().name);
    CHECK(result.passed());
    CHECK(result.bytes_sent == predict_traffic(*network.graph, plan).total);
  }
}

// Added one by one in bfloat16, each 1 would be lost.
TEST_CASE("256, 1, 1, 1 and 1 in BF16 on five workers or ranks sum to 260", "[engine]") {
  NamedTensors fed = {{"x", HostTensor({10, 5})}, {"w", HostTensor({1, 5})}};
  for (int i = 0; i < 50; ++i) fed["x"].values[i] = i % 5 == i / 10 ? 256 : 1;
  fed["w"].values.assign(5, 1);
  Graph graph(ElementType::BFloat16);
  graph.add_result(relu(linear(graph.input("x", {10, 5}), graph.input("w", {1, 5}))));
  // Ten rows make the sum a collective, and one column makes it sends and receives.
  for (const char* reader : {"n", "c"}) {
    const Program program =
        lower(graph, {{5}, {{graph.groups()[0].indices.find("c")}, {graph.groups()[1].indices.find(reader)}}});
    for (const int count : {1, 5}) {
      auto ranks = ThreadJob::run(std::vector<std::string>(count, "host"), [&](const std::shared_ptr<Job>& job) {
        Executor executor(make_cpu_backend(5 / count, 1, job), {program});
        executor.start(0, {}, TensorFeed(fed));
        return executor.finish().results[0].values;
      });
      CHECK(ranks[0].get() == std::vector<float>(10, 260));
    }
  }
}

TEST_CASE("a write that fails does so on every rank, and their sessions go on", "[engine]") {
  const Model model = model_from("{input: [4], layers: [{name: fc, type: linear, out: 4}]}");
  auto ranks = ThreadJob::run({"host", "host"}, [&](const std::shared_ptr<Job>& job) {
    Session session(graphs_of(model), Devices({"cpu:1"}, job), {"model"}, 0);
    const std::string message = message_of<RunError>([&] { session.save("/no such folder/model.safetensors"); });
    return std::pair(message, session.get("fc.weight").values);
  });
  const auto first = ranks[0].get();
  CHECK(first.first.find("no such folder") != std::string::npos);
  CHECK(ranks[1].get() == first);
}

TEST_CASE("small parameters share their transfers, and large ones do not wait for them", "[engine]") {
  const Model model = model_from(R"(
input: [600]
layers: [{type: linear, out: 8}, {type: linear, out: 8}, {type: linear, out: 600}, {type: linear, out: 600}]
)");
  const Network network = build_network(model, 4);
  const Program program = lower(*network.graph, data_parallel_plan(*network.graph, {2}));
  std::vector<std::string> transfers;
  for (const Instruction& instruction : program.devices[0].instructions) {
    if (instruction.is_transfer()) transfers.push_back(instruction.label);
  }
  CHECK(transfers == std::vector<std::string>{"reduce-scatter 3.weight gradient", "all-gather 3.weight",
                                              "reduce-scatter 3.bias and 6 more gradient",
                                              "all-gather 3.bias and 6 more"});
}

}  // namespace
}  // namespace soybean
