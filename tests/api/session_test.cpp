#include <cmath>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <fmt/format.h>
#include <unistd.h>

#include "soybean/session.h"
#include "tests/support/catch.h"
#include "tests/support/samples.h"

namespace soybean {
namespace {

/// low = x and high = x², as two outputs.
class Powers final : public Op {
 public:
  explicit Powers(bool backward = false) : backward_(backward) {}
  std::string name() const override { return "powers"; }
  Signature signature() const override {
    return Signature(backward_ ? "x[...], dlow[...], dhigh[...] -> dx[...]" : "x[...] -> low[...], high[...]");
  }
  Tensors gradient(const GradientArgs& args) const override {
    return {apply_op<Powers>({args.inputs<1>()[0], args.dy(0), args.dy(1)}, true)};
  }
  std::unique_ptr<Kernel> cpu_kernel(const Tile& tile) const override {
    return make_kernel([backward = backward_, count = tile.outputs[0].volume()](const KernelArgs& args) {
      for (int64_t i = 0; i < count; ++i) {
        const float x = args.inputs[0][i];
        args.outputs[0][i] = backward ? args.inputs[1][i] + 2 * x * args.inputs[2][i] : x;
        if (!backward) args.outputs[1][i] = x * x;
      }
    });
  }

 private:
  bool backward_;
};

/// A head that only training has, a tie, and dropout.
void small_classifier(Builder& builder) {
  Tensor x = builder.input("x", {6});
  builder.layer("first");
  x = tanh(linear(x, builder.parameter("weight", {6, 6}, 0.4)));
  builder.layer("second");
  const Tensor scores = linear(builder.training() ? dropout(x, 0.2, "x") : x, builder.tie("weight", "first.weight"));
  builder.result("scores", scores);
  if (builder.predicting()) return;
  const Tensor labels = builder.input("labels", {}, {.type = ElementType::Int32});
  Tensor loss = softmax_cross_entropy(scores, labels);
  builder.layer("auxiliary");
  if (builder.training())
    loss = add(loss, softmax_cross_entropy(linear(x, builder.parameter("weight", {6, 6}, 0.4)), labels));
  builder.loss(loss);
}

SessionSettings on_workers(int workers) {
  return {.recipe = {.batch = 5, .microbatches = 2, .optimizer = AdamW{}},
          .devices = {fmt::format("cpu:{}", workers)},
          .planning = {"random:4"},
          .seed = 9};
}

struct SomeSamples {
  HostTensor x;
  std::vector<int32_t> labels;

  SomeSamples(int64_t count, uint64_t seed) : x(gaussian({count, 6}, seed)) {
    while (std::ssize(labels) < count) labels.push_back(static_cast<int32_t>((labels.size() + seed) % 6));
  }
  Inputs inputs() const { return {{"x", x}, {"labels", TensorView({std::ssize(labels)}, labels)}}; }
};

struct TemporaryFile {
  std::filesystem::path path = std::filesystem::temp_directory_path() / fmt::format("soybean-session-{}", getpid());
  ~TemporaryFile() { std::filesystem::remove(path); }
};

TEST_CASE("each output of an op has a gradient, which is zero where the loss ignores it", "[api]") {
  for (const double low_weight : {0.0, 3.0}) {
    const auto model = [&](Builder& builder) {
      const Tensor x = multiply(builder.input("x", {2}), builder.parameter("w", {2}, 0, 2));
      const Tensors powers = x.graph().apply(std::make_shared<Powers>(), {x});
      builder.loss(low_weight == 0 ? mean(powers[1]) : add(scale(mean(powers[0]), low_weight), mean(powers[1])));
    };
    Session session(model, {.recipe = {.batch = 1}, .devices = {"cpu:2"}});
    session.step({{"x", TensorView({1, 2}, std::vector<float>{1, 3})}}, 1);
    // The loss is the mean of low_weight * w * x + (w * x)², at w = 2.
    const auto half = static_cast<float>(low_weight / 2);
    CHECK(session.get("w").values == std::vector<float>{2 - half - 2, 2 - 3 * half - 18});
  }
}

TEST_CASE("new kinds of step, and a check between steps, leave a session's run as it is", "[api]") {
  Session plain(small_classifier, on_workers(1));
  Session busy(small_classifier, on_workers(3));
  const SomeSamples many(11, 7);
  CHECK(compare(busy.predict({{"x", many.x}}), plain.evaluate(many.inputs()).results).front().error < 1e-5);
  for (const int64_t samples : {5, 5, 3, 1, 5}) {
    const SomeSamples batch(samples, plain.steps());
    CHECK(std::abs(busy.step(batch.inputs(), 0.05).loss - plain.step(batch.inputs(), 0.05).loss) < 1e-4);
    CHECK(busy.evaluate(SomeSamples(busy.steps(), 0).inputs()).results.at("scores").shape == Shape{busy.steps(), 6});
    CHECK(busy.verify(batch.inputs(), 0.05).passed());
  }
  CHECK(compare({{"w", busy.get("second.weight")}}, {{"w", plain.get("first.weight")}}).front().error < 1e-4);
}

TEST_CASE("a checkpoint goes on under other devices and another seed, and weights round to bfloat16", "[api]") {
  const TemporaryFile file;
  const SomeSamples batch(5, 1);
  Session first(small_classifier, on_workers(3));
  first.step(batch.inputs(), 0.05);
  first.save_checkpoint(file.path);
  SessionSettings other = on_workers(2);
  other.seed = 1;
  Session second(small_classifier, other);
  second.resume(file.path);
  CHECK(second.steps() == 1);
  for (int i = 0; i < 2; ++i)
    CHECK(std::abs(second.step(batch.inputs(), 0.05).loss - first.step(batch.inputs(), 0.05).loss) < 1e-5);
  other.recipe.optimizer = Sgd{};
  CHECK_FAILS(InputError, "exp_avg", Session(small_classifier, other).resume(file.path));

  first.save(file.path, ElementType::BFloat16);
  CHECK(SafetensorsFile(file.path).view("second.weight").type() == ElementType::BFloat16);
  second.load(file.path);
  HostTensor rounded = first.get("first.weight");
  for (float& value : rounded.values) value = static_cast<float>(BFloat16(value));
  CHECK(second.get("first.weight").values == rounded.values);
}

TEST_CASE("a session names what is wrong with its inputs, and goes on working", "[api]") {
  Session session(small_classifier, on_workers(2));
  SomeSamples batch(5, 0);
  CHECK_FAILS(InputError, "the input 'labels' is missing", session.step({{"x", batch.x}}, 0.1));
  CHECK_FAILS(InputError, "no input 'lables'; did you mean 'labels'?",
              session.step({{"x", batch.x}, {"lables", batch.x}}, 0.1));
  CHECK_FAILS(InputError, "'labels' must be int32 of shape [5], but is float32",
              session.step({{"x", batch.x}, {"labels", HostTensor({5})}}, 0.1));
  CHECK_FAILS(InputError, "up to the batch of 5", session.step(SomeSamples(6, 0).inputs(), 0.1));
  CHECK_FAILS(InputError, "cannot have 5 values", TensorView({6}, batch.labels));
  batch.labels[3] = 6;
  CHECK_FAILS(InputError, "must be from 0 to 5, but sample 3 has 6", session.step(batch.inputs(), 0.1));
  CHECK(session.steps() == 0);
  CHECK(session.step(SomeSamples(5, 0).inputs(), 0.1).loss > 0);
}

TEST_CASE("a model that cannot be trained says why", "[api]") {
  const auto start = [](const std::function<void(Builder&, Tensor)>& finish) {
    const auto model = [&](Builder& builder) {
      finish(builder, linear(builder.input("x", {6}), builder.parameter("w", {2, 6}, 1)));
    };
    const Session session(model, on_workers(1));
  };
  CHECK_FAILS(InputError, "has no loss", start([](Builder& builder, Tensor y) { builder.result("y", y); }));
  CHECK_FAILS(InputError, "must be a scalar, but has shape [3, 2]",
              start([](Builder& builder, Tensor y) { builder.loss(y); }));
  CHECK_FAILS(InputError, "depends on no trained parameter",
              start([](Builder& builder, Tensor) { builder.loss(mean(builder.input("z", {}))); }));
  CHECK_FAILS(InputError, "label must be int32, but is float32",
              start([](Builder& builder, Tensor y) { softmax_cross_entropy(y, builder.input("z", {})); }));
  CHECK_FAILS(InputError, "up to 6 dimensions",
              start([](Builder& builder, Tensor) { builder.input("z", Shape(6, 1)); }));
  CHECK_FAILS(InputError, "cannot tie 'v': the model has no parameter 'ww'",
              start([](Builder& builder, Tensor) { builder.tie("v", "ww"); }));
}

TEST_CASE("a prediction may have ops that training lacks, and lack others", "[api]") {
  const auto model = [](Builder& builder) {
    Tensor x = builder.input("x", {1, 2, 3});
    if (builder.training()) x = tanh(x);
    const Tensor y = tanh(linear(flatten(x), builder.parameter("w", {4, 6}, 0.5)));
    if (builder.predicting()) return builder.result("p", sigmoid(y));
    builder.result("y", y);
    builder.loss(mean(y));
  };
  const HostTensor x = gaussian({5, 1, 2, 3}, 0);
  for (int seed = 0; seed < 6; ++seed) {
    Session session(model,
                    {.recipe = {.batch = 5}, .devices = {"cpu:4"}, .planning = {fmt::format("random:{}", seed)}});
    HostTensor expected = session.evaluate({{"x", x}}).results.at("y");
    for (float& value : expected.values) value = 1 / (1 + std::exp(-value));
    CHECK(compare(session.predict({{"x", x}}), {{"p", expected}}).front().error < 1e-5);
  }
}

TEST_CASE("a batch norm that is applied twice moves its statistics twice", "[api]") {
  const auto model = [](Builder& builder) {
    const BatchNormTensors bn{builder.parameter("weight", {3}, 0, 1), builder.parameter("bias", {3}, 0),
                              builder.statistic("mean", {3}, 0), builder.statistic("var", {3}, 1)};
    const Tensor a = batch_norm(builder.input("a", {3}), bn, 1e-5, 0.25);
    builder.loss(mean(multiply(a, batch_norm(builder.input("b", {3}), bn, 1e-5, 0.25))));
  };
  const HostTensor a = gaussian({4, 3}, 1);
  const HostTensor b = gaussian({4, 3}, 2);
  HostTensor expected({3});
  for (size_t i = 0; i < 12; ++i) expected.values[i % 3] += 0.25F * (0.75F * a.values[i] + b.values[i]) / 4;
  for (const char* strategy : {"data", "model", "random:1", "random:2", "random:3"}) {
    Session session(model, {.recipe = {.batch = 4}, .devices = {"cpu:3"}, .planning = {strategy}});
    CHECK(session.verify({{"a", a}, {"b", b}}, 0.1).passed());
    CHECK(session.step({{"a", a}, {"b", b}}, 0.1).bytes_sent == session.plan().bytes_per_step);
    CHECK(compare({{"mean", session.get("mean")}}, {{"mean", expected}}).front().error < 1e-5);
  }
}

TEST_CASE("a gradient from a later reader alone is sent once, though both the norm and the update read it", "[api]") {
  const auto model = [](Builder& builder) {
    const Tensor x = builder.input("x", {4});
    const Tensor w = builder.parameter("w", {4, 4}, 1);
    builder.result("unused", linear(x, w));
    builder.loss(mean(linear(tanh(x), w)));
  };
  Session session(model, {.recipe = {.batch = 4, .clip_norm = 1}, .devices = {"cpu:2"}, .planning = {"data"}});
  CHECK(session.step({{"x", gaussian({4, 4}, 0)}}, 0.1).bytes_sent == session.plan().bytes_per_step);
}

TEST_CASE("labels are checked through a cast, and results that cannot be joined are refused", "[api]") {
  const auto model = [](Builder& builder) {
    const Tensor y = linear(builder.input("x", {6}), builder.parameter("w", {3, 6}, 1));
    builder.result("pairs", linear(y, y));
    builder.loss(
        softmax_cross_entropy(y, cast(builder.input("labels", {}, {.type = ElementType::UInt8}), ElementType::Int32)));
  };
  Session session(model, on_workers(1));
  const auto step = [&](const std::vector<uint8_t>& labels) {
    session.step({{"x", gaussian({3, 6}, 0)}, {"labels", TensorView({3}, labels)}}, 0.1);
  };
  CHECK_FAILS(InputError, "from 0 to 2, but sample 1 has 200", step({0, 200, 1}));
  CHECK_FAILS(InputError, "'pairs' cannot be put together", step({0, 2, 1}));
}

TEST_CASE("ops that work by channel refuse a tensor that has none", "[api]") {
  Graph graph;
  const Tensor x = graph.input("x", {3});
  const Tensor v = graph.parameter("v", {1});
  CHECK_FAILS(InputError, "bias: it takes x[n, c, ...]", add_bias(x, v));
  CHECK_FAILS(InputError, "affine: it takes", affine(x, {1}, {0}));
  CHECK_FAILS(InputError, "batch_norm: it takes", batch_norm(x, {v, v, v, v}, 1e-5, 0.1));
  CHECK_FAILS(InputError, "batch_norm: it takes", frozen_batch_norm(x, {v, v, v, v}, 1e-5));
}

TEST_CASE("roles name the splits, and a baseline finds the batch by its role", "[api]") {
  const auto split_of = [](const std::vector<std::string>& pin, const char* strategy) {
    const auto model = [&](Builder& builder) {
      builder.layer("act");
      builder.pin(pin);
      const Tensor x =
          builder.input("x", {4, 2, 3}, {.roles = {IndexRole::Sequence, IndexRole::Head, IndexRole::Channel}});
      const Tensor y = mean(tanh(x));
      builder.loss(multiply(y, builder.parameter("w", {}, 1)));
    };
    const PlanSummary plan = Session(model, {.devices = {"cpu:4"}, .planning = {strategy}}).plan();
    CHECK(plan.ops.back().split == "replicated");
    return plan.ops.front().split;
  };
  CHECK(split_of({}, "data") == "batch 4");
  CHECK(split_of({"sequence", "heads"}, "auto") == "sequence 2 × heads 2");
  CHECK(split_of({"features", "batch"}, "auto") == "features 2 × batch 2");
}

}  // namespace

}  // namespace soybean
