#include "engine/core/error.h"
#include "tests/support/catch.h"
#include "tests/support/samples.h"
#include "tests/support/tensor_feed.h"
#include "tests/training/small_run.h"
#include "tiling/lower/lower.h"
#include "tiling/plan/baselines.h"
#include "train/run/batch_feed.h"

namespace soybean {
namespace {

/// Stands in for an op, and throws when it runs.
class Failing final : public Op {
 public:
  std::string name() const override { return "failing"; }
  Signature signature() const override { return Signature("x[...] -> y[...]"); }
  std::unique_ptr<Kernel> cpu_kernel(const Tile& /*tile*/) const override {
    return make_kernel([](const KernelArgs&) { throw std::runtime_error("the kernel broke"); });
  }
};

TEST_CASE("a worker's failure in either lane stops the others and is the one error", "[engine]") {
  const std::vector<SmallModel> models = small_models();
  const SmallModel& small = models.back();
  for (const Lane lane : {Lane::Compute, Lane::Transfer}) {
    Program program = lower(*small.network.graph, data_parallel_plan(*small.network.graph, {2, 2}));
    for (Instruction& instruction : program.devices[2].instructions) {
      if (instruction.kernels().empty() || instruction.lane != lane) continue;
      Compute failing = instruction.kernels().front();
      failing.op = std::make_shared<Failing>();
      instruction.action = failing;
    }
    Executor executor(make_cpu_backend(4, 1), {program});
    CHECK_FAILS(RunError, "worker 2: the kernel broke", executor.start(0, {}, BatchFeed(Batch(*small.data, {}, 0))));
  }
}

TEST_CASE("a program too large for memory is refused before it allocates", "[engine]") {
  const Network network = build_network(built_in_model("vgg16"), 1'000'000);
  const Program program = lower(*network.graph, data_parallel_plan(*network.graph, {2}));
  CHECK_FAILS(InputError, "TiB of memory for 2 workers", Executor(make_cpu_backend(2), {program}));
}

}  // namespace
}  // namespace soybean
