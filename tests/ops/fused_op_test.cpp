#include <algorithm>
#include <cmath>
#include <numbers>

#include "models/network.h"
#include "ops/ops.h"
#include "tests/support/backend_under_test.h"
#include "tests/support/catch.h"
#include "tests/support/samples.h"
#include "tests/support/tensor_feed.h"
#include "tests/training/small_run.h"
#include "tiling/lower/lower.h"
#include "tiling/plan/baselines.h"
#include "train/model_graphs.h"
#include "train/save_weights.h"

namespace soybean {

// The fused ops against their spelling in general ops, which the rewrites also turn into them.

namespace {

using Spelling = std::function<Tensor(Builder&, Tensor x)>;

struct SpelledRun {
  std::vector<std::string> ops;
  /// The result, and each parameter after a step at a rate of 1, less its first value.
  NamedTensors tensors;
  std::string program = {};
};

SpelledRun run_spelling(const Shape& sample, const Spelling& spelling, bool finds_patterns,
                        const NamedTensors& more = {}) {
  const auto model = [&](Builder& builder) {
    if (finds_patterns) builder.find_patterns();
    const Tensor x = builder.input("x", sample);
    const Tensor y = spelling(builder, ops::plus(x, builder.parameter("shift", sample, 1)));
    builder.result("y", y);
    builder.loss(mean(multiply(y, tanh(y))));
  };
  const ModelGraphs graphs(model, {.batch = 2});
  const Graph& graph = *graphs.planned().graph;
  Runner runner(graphs, data_parallel_plan(graph, {}), only(make_backend_under_test(1)));
  const StartingWeights weights(graphs.planned(), 1);
  load_weights(weights, runner.executor());
  NamedTensors fed = more;
  Shape shape = sample;
  shape.insert(shape.begin(), 2);
  fed["x"] = gaussian(shape, 2);
  // A large rate lifts the updates above the weights' rounding.
  runner.start({Mode::Training, 2}, {1, 1, static_cast<double>(volume(shape))}, TensorFeed(fed));
  SpelledRun run{{}, runner.finish().results};
  run.program = to_string(lower(graph, data_parallel_plan(graph, {})).devices.front());
  for (const Group& group : graph.groups()) run.ops.push_back(group.op);
  for (const Parameter& parameter : weights.parameters()) {
    if (parameter.is_constant) continue;
    std::vector<float>& values = (run.tensors[parameter.name] = runner.executor().state().read(parameter.name)).values;
    std::ranges::transform(values, weights.value_of(parameter).values, values.begin(), std::minus<>());
  }
  return run;
}

void check_alike(const SpelledRun& tested, const SpelledRun& expected) {
  const Difference worst = compare(tested.tensors, expected.tensors, 0).front();
  CAPTURE(worst.name);
  CHECK(worst.error < 2e-5);
}

/// `expected` are the ops between the shift and the loss.
void check_rewrite(const Shape& sample, const Spelling& spelling, const std::vector<std::string>& expected) {
  const SpelledRun rewritten = run_spelling(sample, spelling, true);
  CHECK(std::vector(rewritten.ops.begin() + 1, rewritten.ops.end() - 3) == expected);
  check_alike(rewritten, run_spelling(sample, spelling, false));
}

Tensor plus_number(Tensor x, double number) { return ops::plus(x, ops::number_like(x, number)); }
Tensor to_the(Tensor x, double exponent) { return ops::power(x, ops::number_like(x, exponent)); }

Tensor triangle(Builder& builder, int64_t size, float below, float above) {
  const auto mask = std::make_shared<HostTensor>(Shape{size, size});
  for (int64_t i = 0; i < size * size; ++i) mask->values[i] = i % size <= i / size ? below : above;
  return builder.declare({.name = "mask", .shape = mask->shape, .value = mask, .is_constant = true});
}

TEST_CASE("activations are found however they are spelt, and near misses are not", "[ops]") {
  using B = Builder&;
  check_rewrite({9},
                [](B, Tensor x) {
                  return scale(multiply(x, plus_number(ops::erf(ops::divide(x, ops::number_like(x, 1.41421))), 1)),
                               0.5);
                },
                {"gelu"});
  check_rewrite({9},
                [](B, Tensor x) { return multiply(plus_number(scale(ops::erf(scale(x, 0.70710678)), 0.5), 0.5), x); },
                {"gelu"});
  check_rewrite({9},
                [](B, Tensor x) {
                  return multiply(scale(x, 0.5),
                                  plus_number(tanh(scale(add(x, scale(to_the(x, 3), 0.044715)), 0.79788456)), 1));
                },
                {"gelu_tanh"});
  check_rewrite({9}, [](B, Tensor x) { return ops::divide(x, plus_number(ops::exp(scale(x, -1)), 1)); }, {"silu"});
  check_rewrite({9}, [](B, Tensor x) { return multiply(x, sigmoid(scale(x, 1.702))); },
                {"scale", "sigmoid", "multiply"});
}

TEST_CASE("a multiple of a linear layer is taken on its narrower side", "[ops]") {
  const auto scaled = [](int64_t outputs) {
    return [=](Builder& builder, Tensor x) {
      return sigmoid(scale(linear(x, builder.parameter("w", {outputs, 4}, 0.3)), -1.5));
    };
  };
  check_rewrite({3, 4}, scaled(9), {"scale", "linear", "sigmoid"});
  check_rewrite({3, 4}, scaled(2), {"linear", "scale", "sigmoid"});
}

/// A norm and a gated MLP, whose frozen layers have adapters. `between` is applied wherever two kernels could meet.
Spelling adapted_block(int64_t rank, Tensor (*between)(Tensor)) {
  return [=](Builder& builder, Tensor x) {
    const auto adapted = [&](const std::string& name, Tensor input, int64_t outputs) {
      const int64_t inputs = input.shape().back();
      const auto frozen = std::make_shared<HostTensor>(gaussian({outputs, inputs}, outputs + name.size()));
      for (float& value : frozen->values) value *= 0.05F;
      const Tensor w = builder.declare({.name = name, .shape = frozen->shape, .value = frozen, .is_constant = true});
      const Tensor base = between(ops::plus(linear(input, w), builder.parameter(name + ".bias", {outputs}, 0.1)));
      const Tensor few = between(linear(between(input), builder.parameter(name + ".a", {rank, inputs}, 0.1)));
      return ops::plus(base, linear(few, builder.parameter(name + ".b", {outputs, rank}, 0.1)));
    };
    const int64_t width = x.shape().back();
    const Tensor normed =
        between(ops::layer_norm(x, builder.parameter("gain", {width}, 1), builder.parameter("bias", {width}, 1), 1e-5));
    const Tensor gate = between(ops::silu(adapted("gate", normed, 275)));
    return ops::plus(x, adapted("down", between(multiply(gate, adapted("up", normed, 275))), width));
  };
}

TEST_CASE("an adapter joins its layer's product, and what only its gradients read is computed again", "[ops]") {
  const auto count = [](const SpelledRun& run, std::string_view words) {
    int found = 0;
    for (size_t at = run.program.find(words); at != std::string::npos; at = run.program.find(words, at + 1)) ++found;
    return found;
  };
  const auto as_it_is = [](Tensor x) { return x; };
  const auto kept_apart = [](Tensor x) { return leaky_relu(x, 1); };
  for (const auto& [tokens, rank] : {std::pair{9, 5}, {70, 16}}) {
    CAPTURE(tokens);
    const SpelledRun joined = run_spelling({tokens, 270}, adapted_block(rank, as_it_is), false);
    const SpelledRun apart = run_spelling({tokens, 270}, adapted_block(rank, kept_apart), false);
    CAPTURE(joined.program, apart.program);
    CHECK(count(joined, " + linear + add") == 3);
    CHECK(count(joined, " + linear dx + sum") == 3);
    CHECK(count(joined, "silu again + multiply") == 2);
    CHECK(count(joined, "layer_norm again") == 1);
    CHECK(count(apart, " + linear + add") + count(apart, "again") == 0);
    check_alike(joined, apart);
  }
  // A large gradient hides the reading of its operand.
  CHECK(count(run_spelling({9, 270}, adapted_block(130, as_it_is), false), "layer_norm again") == 0);
}

TEST_CASE("norms are found however they are spelt, with their eps, weight and bias", "[ops]") {
  const auto layer = [](Builder& builder, Tensor x) {
    const Tensor centred = ops::minus(x, ops::mean(x, {-1}));
    const Tensor normal = ops::divide(centred, ops::sqrt(plus_number(ops::mean(to_the(centred, 2), {-1}), 0.3)));
    const Tensor weighted = ops::times(builder.parameter("weight", {6}, 1), normal);
    return ops::plus(weighted, builder.parameter("bias", {6}, 1));
  };
  check_rewrite({3, 6}, layer, {"layer_norm"});
  const auto rms = [](Builder& builder, Tensor x) {
    const Tensor normal =
        ops::times(x, to_the(plus_number(scale(ops::sum(multiply(x, x), {-1}), 1.0 / 6), 1e-6), -0.5));
    return ops::times(normal, builder.parameter("weight", {6}, 1));
  };
  check_rewrite({3, 6}, rms, {"rms_norm"});
  const auto eps_outside = [](Builder& /*builder*/, Tensor x) {
    return ops::divide(x, plus_number(ops::sqrt(ops::mean(multiply(x, x), {-1})), 0.1));
  };
  check_rewrite({6}, eps_outside, {"multiply", "mean", "sqrt", "add", "divide"});
}

TEST_CASE("attention is found with its scale, causal mask and dropout, and its views cancel", "[ops]") {
  // More queries than a block has on any device.
  constexpr int64_t kTokens = 530;
  for (const bool by_where : {false, true}) {
    const auto spelt = [=](Builder& builder, Tensor x) {
      const auto heads = [](Tensor tokens) {
        return ops::permute(ops::reshape(tokens, {2, kTokens, 2, 3}), {0, 2, 1, 3});
      };
      const Tensors qkv = ops::split(x, -1, {6, 6, 6});
      Tensor scores = scale(ops::matmul(scale(heads(qkv[0]), 0.8), ops::move_dim(heads(qkv[1]), -1, -2)), 0.5);
      scores = by_where ? ops::where(triangle(builder, kTokens, 1, 0), scores, ops::number_like(x, -1e9))
                        : ops::plus(scores, triangle(builder, kTokens, 0, -INFINITY));
      const Tensor weights = by_where ? ops::softmax(scores) : dropout(ops::softmax(scores), 0.2, "key");
      return ops::reshape(ops::permute(ops::matmul(weights, heads(qkv[2])), {0, 2, 1, 3}), {2, kTokens, 6});
    };
    check_rewrite({kTokens, 18}, spelt, {"split", "attention"});
  }
}

TEST_CASE("a head that takes its words in chunks gives the losses of whole scores", "[ops]") {
  constexpr int64_t kTokens = 1030;
  constexpr int64_t kWords = 2111;
  NamedTensors fed = {{"labels", HostTensor({2, kTokens})}};
  for (int64_t i = 0; i < 2 * kTokens; ++i)
    fed["labels"].values[i] = i % 9 == 0 ? ops::kIgnoredLabel : static_cast<float>((i + 51) % kWords);
  const auto run = [&](bool is_fused) {
    const auto spelt = [=](Builder& builder, Tensor x) {
      const Tensor weight = builder.parameter("weight", {kWords, 3}, 0.5);
      const Tensor labels = builder.input("labels", {kTokens}, {.type = ElementType::Int32});
      return is_fused ? ops::head_losses(x, weight, labels) : ops::label_losses(linear(x, weight), labels);
    };
    return run_spelling({kTokens, 3}, spelt, false, fed);
  };
  check_alike(run(true), run(false));
}

TEST_CASE("a head keeps scores that are no larger than its weight, with the same results", "[ops]") {
  for (const int64_t features : {5, 6}) {
    NamedTensors fed = {{"labels", HostTensor({2, 3})}};
    fed["labels"].values = {0, 10, ops::kIgnoredLabel, 4, 4, 7};
    const auto run = [&](bool is_fused) {
      const auto spelt = [=](Builder& builder, Tensor x) {
        const Tensor weight = builder.parameter("weight", {11, features}, 0.5);
        const Tensor labels = builder.input("labels", {3}, {.type = ElementType::Int32});
        if (!is_fused) return ops::label_losses(linear(x, weight), labels);
        const Tensor losses = ops::head_losses(x, weight, labels);
        const Graph& graph = x.graph();
        CHECK(graph.producer(graph.producer(losses.id()).inputs[1]).outputs.size() == (features == 6 ? 3U : 2U));
        return losses;
      };
      return run_spelling({3, features}, spelt, false, fed);
    };
    check_alike(run(true), run(false));
  }
}

TEST_CASE("rotary angles at position 4,095 are right under bfloat16", "[ops]") {
  const std::vector<double> frequencies = {1, 0.1, 0.01, 0.001};
  Graph graph(ElementType::BFloat16);
  const Tensor y = ops::rotary(cast(graph.input("x", {1, 4096, 8}), ElementType::BFloat16), frequencies);
  REQUIRE(y.type() == ElementType::BFloat16);
  graph.add_result(y);
  NamedTensors fed = {{"x", HostTensor({1, 4096, 8})}};
  for (size_t i = 0; i < fed["x"].values.size(); ++i) fed["x"].values[i] = i % 8 < 4 ? 1 : 0;
  Plan plan = data_parallel_plan(graph, {3});
  plan.splits.back() = {graph.groups().back().indices.find("t")};
  Executor executor(make_backend_under_test(3), {lower(graph, plan)});
  executor.start(0, {}, TensorFeed(fed));
  const std::span<const float> last = std::span(executor.finish().results[0].values).last(8);
  for (size_t j = 0; j < 4; ++j) {
    // That is the rounding of the result alone.
    CHECK(std::abs(last[j] - std::cos(4095 * frequencies[j])) <= 0x1p-9);
    CHECK(std::abs(last[4 + j] - std::sin(4095 * frequencies[j])) <= 0x1p-9);
  }
}

}  // namespace

}  // namespace soybean
