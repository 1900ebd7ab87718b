#include "engine/core/error.h"
#include "engine/device/cuda/cuda_stream.h"
#include "ops/pool/pool.h"
#include "ops/relu/relu.h"
#include "tests/cuda/strict_backend.h"
#include "tests/support/catch.h"
#include "tests/support/samples.h"
#include "tests/training/small_run.h"
#include "tiling/cost/traffic.h"
#include "tiling/lower/lower.h"
#include "tiling/plan/baselines.h"
#include "train/run/batch_feed.h"

namespace soybean {
namespace {

/// What the stand-in saw of setting up and of five steps; the sends and bytes are those of the steps alone.
standin::Counts counts_of_steps(const SmallModel& small, const Plan& plan, const CudaSettings& settings) {
  const std::unique_ptr<Dataset> data = make_synthetic_data(small.model.input, class_count(small.model), 0);
  const ModelGraphs graphs = graphs_of(small.model);
  Runner runner(graphs, plan, only(make_standin_backend(first_gpus(plan.devices()), settings, roomy_gpus(1))));
  runner.executor();
  const standin::Counts before = standin::counts();
  train(runner, *data, train_settings(small.model, *data, 5, 0), {});
  CHECK(standin::take_violations().empty());
  standin::Counts after = standin::counts();
  after.sends -= before.sends;
  after.nccl_bytes -= before.nccl_bytes;
  return after;
}

TEST_CASE("steps never block the host, and NCCL carries exactly the plan's bytes", "[cuda]") {
  for (const SmallModel& small : small_models()) {
    const Plan plan = random_plan(*small.network.graph, {2, 2, 2}, 4);
    const standin::Counts counts = counts_of_steps(small, plan, {});
    CHECK(counts.host_synchronisations == 0);
    CHECK(counts.nccl_threads == 0);
    CHECK(counts.nccl_bytes == 5 * predict_traffic(*small.network.graph, plan).total);
  }
}

TEST_CASE("even data parallelism uses only collectives, with one split of the communicator per cut", "[cuda]") {
  const std::vector<SmallModel> models = small_models();
  const standin::Counts counts =
      counts_of_steps(models.back(), data_parallel_plan(*models.back().network.graph, {2, 2}), {});
  CHECK(counts.sends == 0);
  CHECK(counts.reduce_scatters > 0);
  CHECK(counts.reduce_scatters == counts.all_gathers);
  CHECK(counts.splits == 2);
}

TEST_CASE("cuts whose links are alike are crossed by one collective", "[cuda]") {
  const std::vector<SmallModel> models = small_models();
  Plan plan = data_parallel_plan(*models.back().network.graph, {2, 2, 2});
  const standin::Counts apart = counts_of_steps(models.back(), plan, {});
  plan.alike = {false, true, true};
  const standin::Counts together = counts_of_steps(models.back(), plan, {});
  CHECK(together.splits == 0);
  CHECK(3 * 4 * together.reduce_scatters == apart.reduce_scatters);
  CHECK(together.nccl_bytes == apart.nccl_bytes);
}

TEST_CASE("only the pairs that send to each other are connected", "[cuda]") {
  Graph graph;
  graph.add_result(max_pool(relu(graph.input("x", {1, 1, 32, 4})), {{{3, 1, 1}, {3, 1, 1}}}));
  const auto greetings = [&](const Plan& plan) {
    const Executor executor(make_standin_backend(first_gpus(8), {}, roomy_gpus(1)), {lower(graph, plan)});
    return standin::counts().sends + standin::counts().all_to_alls;
  };
  CHECK(greetings({{8}, {{graph.groups()[0].indices.find("h")}, {graph.groups()[1].indices.find("p")}}}) == 2 * 7);
  CHECK(greetings(data_parallel_plan(graph, {8})) == 0);
}

TEST_CASE("precision and determinism reach the libraries", "[cuda]") {
  const std::vector<SmallModel> models = small_models();
  const auto counts = [&](Precision precision, bool deterministic) {
    return counts_of_steps(models.front(), data_parallel_plan(*models.front().network.graph, {}),
                           {precision, deterministic});
  };
  const standin::Counts usual = counts(Precision::Default, false);
  CHECK(usual.tf32_convolutions == usual.convolutions);
  CHECK(usual.tf32_gemms == 0);
  CHECK(usual.nondeterministic_convolutions > 0);
  const standin::Counts strict = counts(Precision::Fp32, true);
  CHECK(strict.convolutions > 0);
  CHECK(strict.tf32_convolutions + strict.tf32_gemms + strict.nondeterministic_convolutions == 0);
  const standin::Counts fast = counts(Precision::Tf32, false);
  CHECK(fast.tf32_gemms == fast.gemms);
}

TEST_CASE("algorithms chosen by timing give the one-worker run", "[cuda]") {
  for (const SmallModel& small : small_models()) {
    const Plan plan = random_plan(*small.network.graph, {3}, 2);
    check_same_run(small.run(plan, make_standin_backend(first_gpus(3), {Precision::Fp32}, roomy_gpus(2))),
                   small.reference());
    CHECK(standin::take_violations().empty());
  }
}

TEST_CASE("a timed run reads its events only once they have passed", "[cuda]") {
  const std::vector<SmallModel> models = small_models();
  const SmallModel& small = models.front();
  const ModelGraphs graphs = graphs_of(small.model);
  Runner runner(graphs, random_plan(*small.network.graph, {2}, 1),
                only(make_standin_backend(first_gpus(2), {}, roomy_gpus(6))), {true});
  int timed = 0;
  runner.on_pass = [&](int64_t /*step*/, const StepResult& result) {
    for (const Span& span : result.spans[1]) timed += span.end > span.begin ? 1 : 0;
  };
  train(runner, *small.data, train_settings(small.model, *small.data, 2, 0), {});
  CHECK(timed == 2 * std::ssize(runner.executor().program(0).devices[1].instructions));
  CHECK(standin::take_violations().empty());
}

TEST_CASE("missing GPUs are clear errors", "[cuda]") {
  standin::Settings machine = roomy_gpus(0);
  machine.gpus = 2;
  CHECK_FAILS(InputError, "there is no GPU 2; this machine has 2 GPUs", make_standin_backend({0, 2}, {}, machine));
  machine.peer_access = false;
  CHECK_FAILS(InputError, "List each GPU once", make_standin_backend({0, 0, 1}, {}, machine));
  machine.driver = false;
  CHECK_FAILS(InputError, "no NVIDIA driver is installed", make_standin_backend({0}, {}, machine));
}

TEST_CASE("a library that is missing or too old is named, with the version that is needed", "[cuda]") {
  standin::Settings machine = roomy_gpus(0);
  machine.missing_library = "libcudnn";
  CHECK_FAILS(InputError, "libcudnn.so.9: No such file or directory. Install cuDNN 9.0.0 or later",
              make_standin_backend({0}, {}, machine));
  machine.missing_library = "libnccl";
  CHECK(make_standin_backend({0}, {}, machine)->workers() == 1);
  CHECK_FAILS(InputError, "Install NCCL 2.22.0 or later", make_standin_backend({0, 1}, {}, machine));
  machine.missing_library = "";
  machine.nccl_version = 21805;
  CHECK_FAILS(InputError, "version 2.18.5, which is too old. Install NCCL 2.22.0",
              make_standin_backend({0, 1}, {}, machine));
}

TEST_CASE("a GPU without BF16 says so, and names the other precisions", "[cuda]") {
  standin::Settings machine = roomy_gpus(0);
  machine.compute_capability = 75;
  CHECK_FAILS(InputError, "is 7.5, and they came with 8.0, as did TF32. Leave out --precision",
              make_standin_backend({0}, {Precision::Bf16}, machine));
}

TEST_CASE("what NCCL has really taken counts against a GPU's memory", "[cuda]") {
  const std::vector<SmallModel> models = small_models();
  const Program program = lower(*models.back().network.graph, data_parallel_plan(*models.back().network.graph, {2}));
  standin::Settings machine = roomy_gpus(0);
  machine.nccl_memory_bytes = int64_t{90} << 20U;
  CHECK(Executor(make_standin_backend({0, 1}, {}, machine), {program}).unfinished() == 0);
  machine.nccl_memory_bytes = (int64_t{95} << 20U) + (1000 << 10U);
  CHECK_FAILS(InputError, "of memory on GPU 0", Executor(make_standin_backend({0, 1}, {}, machine), {program}));
  CHECK(standin::counts().live_objects == 0);
}

TEST_CASE("too little GPU memory is reported before the first step, with the need and what is free", "[cuda]") {
  const Network network = build_network(built_in_model("vgg16"), 8);
  const Program program = lower(*network.graph, data_parallel_plan(*network.graph, {}));
  CHECK_FAILS(InputError, "GiB of memory on GPU 0, which has 100.0 MiB free",
              Executor(make_standin_backend({0}, {}, roomy_gpus(0)), {program}));
  CHECK(standin::counts().live_objects == 0);
}

/// Data parallelism on four GPUs, with the program of worker 2 spoilt.
template <typename Spoil>
std::string failure_of(Spoil spoil) {
  const std::vector<SmallModel> models = small_models();
  const SmallModel& small = models.back();
  Program program = lower(*small.network.graph, data_parallel_plan(*small.network.graph, {2, 2}));
  spoil(program.devices[2].instructions);
  std::string message = message_of<RunError>([&] {
    Executor executor(make_standin_backend(first_gpus(4), {Precision::Fp32, true, 0.5}, roomy_gpus(3)), {program});
    executor.start(0, {}, BatchFeed(Batch(*small.data, {}, 0)));
    executor.finish();
  });
  CHECK(standin::counts().live_objects == 0);
  return message;
}

TEST_CASE("a peer that never comes trips the deadline, which names it", "[cuda]") {
  const std::string message = failure_of([](std::vector<Instruction>& instructions) {
    std::find_if(instructions.rbegin(), instructions.rend(), std::mem_fn(&Instruction::is_transfer))->action =
        LocalCopy();
  });
  CAPTURE(message);
  CHECK(message.starts_with("worker 3: gave up after 0.5 s on all-gather with worker 2"));
}

/// Blocks its thread until the GPU is idle, as any launch does once the GPU's queue is full.
class Blocking final : public Op {
 public:
  std::string name() const override { return "blocking"; }
  Signature signature() const override { return Signature("x[...] -> y[...]"); }
  std::unique_ptr<Kernel> cpu_kernel(const Tile& /*tile*/) const override { return nullptr; }
  std::unique_ptr<Kernel> cuda_kernel(const Tile& /*tile*/, CudaContext& /*context*/) const override {
    return make_kernel([](const KernelArgs& args) { cudaStreamSynchronize(native_stream(*args.stream)); });
  }
};

TEST_CASE("a call that is stuck behind a stalled transfer is freed by the watchdog, which names the peers", "[cuda]") {
  const std::string message = failure_of([](std::vector<Instruction>& instructions) {
    instructions.push_back(
        {Collective{std::get<Collective>(
             std::find_if(instructions.rbegin(), instructions.rend(), std::mem_fn(&Instruction::is_transfer))->action)},
         Lane::Transfer, 0, "one too many"});
    instructions.push_back({Compute{std::make_shared<Blocking>(), {}, {}, {}, {}}, Lane::Transfer, 0, "blocking"});
  });
  CAPTURE(message);
  CHECK(message.starts_with("worker 2: gave up after 0.5 s on a transfer with workers 0, 3"));
}

TEST_CASE("two NCCL calls swapped on one rank stop the run", "[cuda]") {
  const std::string message = failure_of([](std::vector<Instruction>& instructions) {
    const auto first = std::find_if(instructions.begin(), instructions.end(), std::mem_fn(&Instruction::is_transfer));
    const auto second = std::find_if(first + 1, instructions.end(), [&](const Instruction& other) {
      return other.is_transfer() &&
             std::get<Collective>(other.action).group == std::get<Collective>(first->action).group;
    });
    std::swap(first->action, second->action);
  });
  CHECK(message.starts_with("worker "));
  CHECK_FALSE(standin::take_violations().empty());
}

}  // namespace
}  // namespace soybean
