// State on GPUs that outlives the programs and the plan that trained it.

#include <cuda_runtime_api.h>

#include "ops/ops.h"
#include "tests/cuda/strict_backend.h"
#include "tests/support/catch.h"
#include "tests/support/samples.h"
#include "tests/support/tensor_feed.h"
#include "tests/training/small_run.h"
#include "tiling/plan/baselines.h"
#include "train/save_weights.h"

namespace soybean {
namespace {

/// Its variants have ever longer sequences.
void two_layers(Builder& builder) {
  Tensor x = builder.input("x", {2 + 40 * builder.variant(), 6});
  for (const char* name : {"first", "second"}) {
    builder.layer(name);
    x = tanh(ops::plus(linear(x, builder.parameter("weight", {6, 6}, 0.4)), builder.parameter("bias", {6}, 0.4)));
  }
  builder.loss(mean(multiply(x, x)));
}

/// Without a ban on allocation, since programs come and go.
std::unique_ptr<Backend> fresh_gpus(int count) {
  standin::reset(roomy_gpus(count));
  return make_cuda_backend(first_gpus(count), {Precision::Fp32, true, 60});
}

void train_variants(Runner& runner, const std::vector<int>& variants) {
  for (const int variant : variants) {
    const int64_t step = runner.counts.steps + 1;
    runner.prepare({{Mode::Training, 4, variant}});
    runner.start({Mode::Training, 4, variant}, {0, step, 0.1},
                 TensorFeed({{"x", gaussian({4, 2 + 40 * variant, 6}, step)}}));
    runner.finish();
  }
}

TEST_CASE("training goes on through new shapes, a larger arena, other plans and a stay on the host", "[cuda]") {
  for (const auto& [precision, tolerance] : {std::pair(ElementType::Float32, 1e-5), {ElementType::BFloat16, 1e-2}}) {
    const ModelGraphs graphs(two_layers, {.batch = 4, .optimizer = Sgd{.momentum = 0.9}}, Mode::Training, precision);
    const Graph& graph = *graphs.planned().graph;
    const auto weights_after = [&](std::unique_ptr<Backend> backend, const std::vector<int>& cuts) {
      Runner runner(graphs, data_parallel_plan(graph, cuts), only(std::move(backend)));
      load_weights(StartingWeights(graphs.planned(), 1), runner.executor());
      train_variants(runner, {0, 0, 1, 0, 2, 1, 0});
      runner.forget(1);
      for (uint64_t seed = 0; seed < 4; ++seed) {
        runner.follow(graphs, random_plan(graph, cuts, seed));
        train_variants(runner, {0, 2, 0});
        if (seed == 1) runner.vacate();
      }
      NamedTensors weights;
      for (const Parameter& each : graphs.planned().parameters) weights[each.name] = runner.state().read(each.name);
      return weights;
    };
    const NamedTensors on_gpus = weights_after(fresh_gpus(4), {2, 2});
    CHECK(compare(on_gpus, weights_after(make_cpu_backend(1), {})).front().error < tolerance);
    CHECK(standin::take_violations().empty());
    CHECK(standin::counts().live_objects == 0);
  }
}

TEST_CASE("a new shape and an evaluation share the tiles of the state", "[cuda]") {
  const ModelGraphs graphs(two_layers, {.batch = 4});
  Runner runner(graphs, data_parallel_plan(*graphs.planned().graph, {2}), only(fresh_gpus(2)));
  runner.prepare({{Mode::Training, 4}, {Mode::Training, 4, 1}, {Mode::Evaluation, 3, 2}});
  const auto tiles_of = [&](int program) {
    std::map<std::string, const Holding*> holdings;
    for (const auto& item : runner.executor().lease(program).items) holdings[item.holding->name] = item.holding;
    return holdings;
  };
  CHECK(tiles_of(1) == tiles_of(0));
  CHECK(tiles_of(2).at("first.weight") == tiles_of(0).at("first.weight"));
}

TEST_CASE("another's tensor on a GPU goes to the workers and back, and the caller's GPU stays current", "[cuda]") {
  std::unique_ptr<Backend> backend = fresh_gpus(3);
  REQUIRE(cudaSetDevice(1) == cudaSuccess);
  const HostTensor given = gaussian({6, 6}, 1);
  constexpr size_t kBytes = 36 * sizeof(float);
  float* foreign = nullptr;
  REQUIRE(cudaMalloc(reinterpret_cast<void**>(&foreign), 2 * kBytes) == cudaSuccess);
  cudaStream_t stream = nullptr;
  REQUIRE(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, 0) == cudaSuccess);
  const auto copy = [&](float* target, const float* source) {
    REQUIRE(cudaMemcpyAsync(target, source, kBytes, cudaMemcpyDefault, stream) == cudaSuccess);
    REQUIRE(cudaStreamSynchronize(stream) == cudaSuccess);
  };
  copy(foreign, given.values.data());
  {
    const ModelGraphs graphs(two_layers, {.batch = 6});
    Runner runner(graphs, data_parallel_plan(*graphs.planned().graph, {3}), only(std::move(backend)));
    StateStore& state = runner.executor().state();
    REQUIRE(state.is_direct("first.weight"));
    state.write({{"first.weight", {foreign, 36, 1}}});
    CHECK(state.read("first.weight").values == given.values);
    CHECK(state.read_own("first.weight", {foreign + 36, 36, 1}));
    CHECK(free_gpu_memory(2) > 0);
  }
  int current = 0;
  CHECK((cudaGetDevice(&current) == cudaSuccess && current == 1));
  std::vector<float> back(36);
  copy(back.data(), foreign + 36);
  CHECK(back == given.values);
  CHECK(cudaStreamDestroy(stream) == cudaSuccess);
  CHECK(cudaFree(foreign) == cudaSuccess);
  CHECK(standin::take_violations().empty());
}

}  // namespace
}  // namespace soybean
