#include "engine/core/error.h"
#include "ops/relu/relu.h"
#include "tests/support/catch.h"
#include "tests/support/forwarding_backend.h"
#include "tests/support/samples.h"
#include "tests/support/tensor_feed.h"
#include "tests/training/small_run.h"
#include "tiling/lower/lower.h"
#include "tiling/plan/baselines.h"
#include "train/classifier/batch_feed.h"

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

/// CPU workers whose kernels for one op are a little wrong.
class SkewedBackend final : public ForwardingBackend {
 public:
  SkewedBackend(std::string op, float factor)
      : ForwardingBackend(make_cpu_backend(2, 1)), op_(std::move(op)), factor_(factor) {}

  std::unique_ptr<Device> open(int worker) override {
    return std::make_unique<Skewed>(ForwardingBackend::open(worker), *this);
  }

 private:
  class Skewed final : public Device {
   public:
    Skewed(std::unique_ptr<Device> device, const SkewedBackend& owner) : device_(std::move(device)), owner_(owner) {}

    bool is_host() const override { return true; }
    Memory allocate(int64_t bytes) override { return device_->allocate(bytes); }
    Memory allocate_staging(int64_t bytes) override { return device_->allocate_staging(bytes); }
    Stream& stream(Lane lane) override { return device_->stream(lane); }
    std::unique_ptr<Event> make_event() override { return device_->make_event(); }
    std::unique_ptr<Timestamp> make_timestamp() override { return device_->make_timestamp(); }
    bool reached(Event& event) override { return device_->reached(event); }
    void synchronize() override { device_->synchronize(); }

    std::unique_ptr<Kernel> make_kernel(const Op& op, const Tile& tile) override {
      const std::shared_ptr<Kernel> kernel = device_->make_kernel(op, tile);
      const float factor = op.name() == owner_.op_ ? owner_.factor_ : 1;
      const auto body = [=, count = tile.outputs[0].volume(), type = tile.type](const KernelArgs& args) {
        kernel->run(args);
        if (factor == 1) return;
        with_floating_type(type, [&]<typename T>(T) {
          for (T& value : std::span(args.output<T>(0), count)) value = T(static_cast<float>(value) * factor);
        });
      };
      return soybean::make_kernel(body, kernel->workspace_bytes());
    }

   private:
    std::unique_ptr<Device> device_;
    const SkewedBackend& owner_;
  };

  std::string op_;
  float factor_;
};

TEST_CASE("verify finds a gradient that is wrong by a thousandth, and names it", "[engine]") {
  const std::vector<SmallModel> models = small_models();
  const SmallModel& small = models.front();
  const auto verify = [&](float factor) {
    return verify_model(small.model, data_parallel_plan(*small.network.graph, {2}),
                        std::make_unique<SkewedBackend>("lrn dx", factor), small.weights, 0);
  };
  CHECK(verify(1).passed());
  const Verification wrong = verify(1.001F);
  CHECK_FALSE(wrong.passed());
  CHECK(wrong.differences.front().name.find(" first.") != std::string::npos);
}

TEST_CASE("verify in BF16 finds a gradient that is wrong by an eighth", "[engine]") {
  const std::vector<SmallModel> models = small_models();
  const SmallModel& small = models.front();
  const auto verify = [&](float factor) {
    return verify_model(small.model, data_parallel_plan(*small.network.graph, {2}),
                        std::make_unique<SkewedBackend>("lrn dx", factor), small.weights, 0, ElementType::BFloat16);
  };
  CHECK(verify(1).passed());
  CHECK_FALSE(verify(1.125F).passed());
}

TEST_CASE("verify also runs the fused kernels that only training's own program has", "[engine]") {
  const std::vector<SmallModel> models = small_models();
  const SmallModel& small = models.front();
  const Verification wrong = verify_model(small.model, model_parallel_plan(*small.network.graph, {2}),
                                          std::make_unique<SkewedBackend>("linear dw + sgd", 1.001F), small.weights, 0);
  CHECK_FALSE(wrong.passed());
}

TEST_CASE("ReLU adopts another run's choice only where its own was close", "[engine]") {
  Graph graph;
  relu(graph.input("x", {1, 4}));
  const std::vector<float> x = {1e-6F, -1e-6F, 0.5F, -0.5F};
  std::vector<float> y = {1e-6F, 0, 0.5F, 0};
  KernelArgs args;
  args.inputs[0] = x.data();
  args.outputs[0] = y.data();
  graph.nodes()[0].op->adopt_choices({{Box(Shape{1, 4})}, {Box(Shape{1, 4})}, {}}, args, {{0, 1, 0, 1}}, 1e-4F);
  CHECK(y == std::vector<float>{0, 1e-6F, 0.5F, 0});
}

}  // namespace
}  // namespace soybean
