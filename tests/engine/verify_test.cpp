#include "engine/core/text.h"
#include "ops/relu/relu.h"
#include "tests/support/catch.h"
#include "tests/support/forwarding_backend.h"
#include "tests/support/samples.h"
#include "tests/training/small_run.h"
#include "tiling/plan/baselines.h"

namespace soybean {
namespace {

/// Runs a kernel of a worker wrongly.
using KernelFault = std::function<void(int worker, Kernel& kernel, const Tile& tile, const KernelArgs& args)>;

/// Multiplies the first output, by a factor for each worker.
KernelFault scaled(float first, float second) {
  return [=](int worker, Kernel& kernel, const Tile& tile, const KernelArgs& args) {
    kernel.run(args);
    with_floating_type(tile.type, [&]<typename T>(T) {
      for (T& value : std::span(args.output<T>(0), tile.outputs[0].volume()))
        value = T(static_cast<float>(value) * (worker == 0 ? first : second));
    });
  };
}

/// Two CPU workers with a fault in the kernels whose names match a pattern.
class SkewedBackend final : public ForwardingBackend {
 public:
  SkewedBackend(std::string op, KernelFault fault)
      : ForwardingBackend(make_cpu_backend(2, 1)), op_(std::move(op)), fault_(std::move(fault)) {}
  SkewedBackend(std::string op, float factor) : SkewedBackend(std::move(op), scaled(factor, factor)) {}

  std::unique_ptr<Device> open(int worker) override {
    return std::make_unique<Skewed>(ForwardingBackend::open(worker), *this, worker);
  }

 private:
  class Skewed final : public Device {
   public:
    Skewed(std::unique_ptr<Device> device, const SkewedBackend& owner, int worker)
        : device_(std::move(device)), owner_(owner), worker_(worker) {}

    bool is_host() const override { return true; }
    Memory allocate(int64_t bytes) override { return device_->allocate(bytes); }
    Memory allocate_staging(int64_t bytes) override { return device_->allocate_staging(bytes); }
    Stream& stream(Lane lane) override { return device_->stream(lane); }
    std::unique_ptr<Event> make_event() override { return device_->make_event(); }
    std::unique_ptr<Timestamp> make_timestamp() override { return device_->make_timestamp(); }
    bool reached(Event& event) override { return device_->reached(event); }
    void synchronize() override { device_->synchronize(); }

    std::unique_ptr<Kernel> make_kernel(const Op& op, const Tile& tile) override {
      if (!matches_pattern(owner_.op_, op.name())) return device_->make_kernel(op, tile);
      const std::shared_ptr<Kernel> kernel = device_->make_kernel(op, tile);
      return soybean::make_kernel(
          [this, kernel, tile](const KernelArgs& args) { owner_.fault_(worker_, *kernel, tile, args); },
          kernel->workspace_bytes());
    }

   private:
    std::unique_ptr<Device> device_;
    const SkewedBackend& owner_;
    int worker_;
  };

  std::string op_;
  KernelFault fault_;
};

/// Runs the kernel on a copy of one input that `change` has been given.
template <typename Change>
KernelFault with_input(size_t input, Change change) {
  return [=](int worker, Kernel& kernel, const Tile& tile, KernelArgs args) {
    std::vector<float> values(args.inputs[input], args.inputs[input] + tile.inputs[input].volume());
    change(worker, tile.inputs[input], values);
    args.inputs[input] = values.data();
    kernel.run(args);
  };
}

TEST_CASE("verify allows for a gradient that is only rounding, and still finds every kind of fault", "[engine]") {
  const SmallModel small(R"(
input: [3, 16, 16]
layers: [{type: conv, out: 16, kernel: 3, padding: 1}, {type: relu}, {type: global_avg_pool}, {type: flatten},
  {type: linear, out: 32}, {type: batch_norm}, {type: relu}, {type: linear, out: 10}]
train: {batch: 8}
)",
                         8);
  const Graph& graph = *small.network.graph;
  const Plan by_batch = data_parallel_plan(graph, {2});
  Plan by_rows = by_batch;
  by_rows.splits[0] = {graph.groups()[0].indices.find("p")};
  const auto passes = [&](const Plan& plan, const char* op, KernelFault fault) {
    return verify_model(small.model, plan, std::make_unique<SkewedBackend>(op, std::move(fault)), small.weights, 0)
        .passed();
  };
  CHECK(passes(by_batch, "conv df", scaled(1, 1)));
  CHECK(passes(by_rows, "conv df", scaled(1, 1)));

  const auto drop_halo_row = [](int worker, const Box& box, std::vector<float>& x) {
    for (int64_t n = 0; n < box.size(0) && worker == 1; ++n)
      std::fill_n(x.begin() + n * box.volume() / box.size(0), box.size(1) * box.size(3), 0.0F);
  };
  CHECK_FALSE(passes(by_rows, "conv df", with_input(1, drop_halo_row)));
  const auto double_bias = [](int /*worker*/, const Box& /*box*/, std::vector<float>& bias) {
    for (float& value : bias) value *= 2;
  };
  CHECK_FALSE(passes(by_batch, "conv + bias*", with_input(2, double_bias)));
  const auto local_mean = [](int worker, Kernel& kernel, const Tile& tile, const KernelArgs& args) {
    kernel.run(args);
    for (double& sum : std::span(args.output<double>(0), tile.outputs[0].volume())) sum *= worker == 0 ? 2 : 0;
  };
  CHECK_FALSE(passes(by_batch, "batch_norm moments", local_mean));
  // An unsummed gradient, and one that is 1% off.
  CHECK_FALSE(passes(by_batch, "conv df", scaled(1, 0)));
  CHECK_FALSE(passes(by_batch, "conv df", scaled(1.01F, 1.01F)));
}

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

TEST_CASE("verify never agrees with a fault in a gradient that is a sliver of all", "[engine]") {
  const SmallModel small(R"(
input: [4]
layers: [{type: affine, scale: [300]}, {type: linear, out: 6}, {type: affine, scale: [0.003]}, {type: tanh},
  {type: linear, out: 3, bias: false}]
train: {batch: 8}
)",
                         8);
  for (const ElementType precision : {ElementType::Float32, ElementType::BFloat16}) {
    for (const float factor : {0.0F, 0.5F, 2.0F, -1.0F}) {
      const Verification result =
          verify_model(small.model, data_parallel_plan(*small.network.graph, {2}),
                       std::make_unique<SkewedBackend>("bias db", factor), small.weights, 0, precision);
      CAPTURE(factor, result.differences.front().name);
      const bool is_in_doubt = result.least_sure().unseen > 0.4 && result.least_sure().name.ends_with("bias");
      CHECK((!result.passed() || (precision == ElementType::BFloat16 && is_in_doubt)));
    }
  }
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
