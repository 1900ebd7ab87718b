#include "ops/foreign/foreign.h"

#include <atomic>

#include "engine/device/cuda/cuda_calls.h"
#include "engine/graph/graph.h"
#include "engine/runtime/executor.h"
#include "ops/scale/scale.h"
#include "tests/support/backend_under_test.h"
#include "tests/support/catch.h"
#include "tests/support/samples.h"
#include "tests/support/tensor_feed.h"
#include "tiling/lower/lower.h"
#include "tiling/plan/baselines.h"

namespace soybean {
namespace {

TEST_CASE("a foreign op queues its work on its worker's stream, and is called at every step", "[cuda]") {
  for (const int devices : {1, 2}) {
    std::atomic<int> calls = 0;
    const auto copy = [&](const ForeignCall& call) {
      calls += call.gpu >= 0 && call.state.step > 1 ? 1 : 0;
      SOYBEAN_CUDA(cudaMemcpyAsync, call.outputs[0].values, call.inputs[0].values,
                   volume(call.inputs[0].shape) * kElementBytes, cudaMemcpyDefault,
                   reinterpret_cast<cudaStream_t>(call.stream));  // NOLINT(performance-no-int-to-ptr)
    };
    Graph graph;
    const Tensor doubled = scale(graph.input("x", {4, 3}), 2);
    graph.add_result(scale(
        apply_foreign({doubled}, {.name = "copy", .has_samples = {true}, .outputs = {{3}}, .run = copy})[0], 0.5));
    Executor executor(make_backend_under_test(devices), {lower(graph, data_parallel_plan(graph, {devices}))});
    for (int64_t step = 2; step < 5; ++step) {
      const NamedTensors fed = {{"x", gaussian({4, 3}, step)}};
      executor.start(0, {0, step, 0}, TensorFeed(fed));
      CHECK(executor.finish().results[0].values == fed.at("x").values);
    }
    CHECK(calls == 3 * devices);
  }
}

}  // namespace
}  // namespace soybean
