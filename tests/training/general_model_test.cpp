#include <algorithm>
#include <cmath>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "ops/ops.h"
#include "tests/support/backend_under_test.h"
#include "tests/support/catch.h"
#include "tests/support/tensor_feed.h"
#include "tests/training/small_run.h"
#include "tiling/cost/traffic.h"
#include "tiling/lower/lower.h"
#include "tiling/plan/baselines.h"
#include "train/save_weights.h"

namespace soybean {
namespace {

constexpr int64_t kSamples = 5;

/// Every element type and both storage orders on their way between ops, ranks 0 to 6, a parameter that is a scalar, one
/// with readers in two orders, and one that is never read.
void every_kind_of_tensor(Builder& builder) {
  const Tensor pixels = builder.input("pixels", {3, 4, 2}, {.type = ElementType::UInt8});
  const Tensor counts = builder.input("counts", {2, 1, 3, 2, 2}, {.type = ElementType::Int32});
  builder.layer("image");
  const Tensor filters = builder.parameter("weight", {3, 3, 1, 1}, 0.5);
  const Tensor row_major = scale(cast(cast(pixels, ElementType::Int32), ElementType::Float32), 0.01);
  const Tensor image = add(row_major, conv(row_major, filters, {}));
  builder.layer("counts");
  // Small whole numbers are exact in every type.
  const Tensor narrow = cast(cast(counts, ElementType::UInt8), ElementType::BFloat16);
  const Tensor features = concat({flatten(tanh(image)), flatten(scale(cast(narrow, ElementType::Float32), 0.1))});
  builder.layer("head");
  builder.parameter("unread", {3}, 1);
  const Tensor scores = linear(features, builder.parameter("weight", {4, 48}, 0.2));
  builder.result("scores", scores);
  builder.layer("loss");
  const Tensor fit = softmax_cross_entropy(scores, builder.input("labels", {}, {.type = ElementType::Int32}));
  const Tensor penalty = multiply(mean(multiply(filters, filters)), sigmoid(builder.parameter("strength", {}, 0, 0.3)));
  builder.result("fit", fit);
  builder.loss(add(add(fit, penalty), scale(multiply(fit, fit), 0.1)));
}

NamedTensors whole_numbers() {
  NamedTensors inputs = {{"pixels", HostTensor({kSamples, 3, 4, 2})},
                         {"counts", HostTensor({kSamples, 2, 1, 3, 2, 2})},
                         {"labels", HostTensor({kSamples})}};
  for (const auto& [name, limit] : {std::pair("pixels", 256), {"counts", 10}, {"labels", 4}}) {
    uint64_t i = 0;
    for (float& value : inputs[name].values) value = static_cast<float>(Random(limit).below(i++, limit));
  }
  return inputs;
}

struct OneStep {
  Runner::Finished output;
  /// With a rate of 1, the gradients.
  NamedTensors changes;
};

OneStep step_once(const ModelGraphs& graphs, const Plan& plan, const StartingWeights& weights) {
  Runner runner(graphs, plan, only(make_backend_under_test(plan.devices())));
  runner.executor().poison_scratch();
  load_weights(weights, runner.executor());
  runner.start({Mode::Training, kSamples}, {0, 1, 1}, TensorFeed(whole_numbers()));
  OneStep step{runner.finish(), {}};
  for (const Parameter& parameter : weights.parameters()) {
    CHECK(runner.executor().state().copies_agree(parameter.name));
    std::vector<float>& change = (step.changes[parameter.name] = weights.value_of(parameter)).values;
    std::ranges::transform(change, runner.executor().state().read(parameter.name).values, change.begin(),
                           std::minus<>());
  }
  return step;
}

TEST_CASE("a model of every type, order and rank has the gradients of its loss", "[same-run]") {
  const ModelGraphs graphs(every_kind_of_tensor, {.batch = kSamples, .microbatches = 2});
  const Plan plan = data_parallel_plan(*graphs.planned().graph, {});
  const StartingWeights weights(graphs.planned(), 1);
  const NamedTensors gradients = step_once(graphs, plan, weights).changes;
  for (size_t i = 0; i < weights.parameters().size(); ++i) {
    // Along the gradient, the loss rises at the rate of its squared norm.
    const std::vector<float>& gradient = gradients.at(weights.parameters()[i].name).values;
    const auto loss_at = [&](float distance) {
      std::vector<Parameter> moved = weights.parameters();
      HostTensor value = weights.value_of(moved[i]);
      for (size_t at = 0; at < gradient.size(); ++at) value.values[at] += distance * gradient[at];
      moved[i].value = std::make_shared<HostTensor>(value);
      return step_once(graphs, plan, {moved, 1}).output.loss;
    };
    CAPTURE(weights.parameters()[i].name);
    const double length = norm(gradient);
    REQUIRE((length == 0) == (weights.parameters()[i].name == "head.unread"));
    if (length == 0) continue;
    const auto distance = static_cast<float>(0.02 / length);
    CHECK(std::abs((loss_at(distance) - loss_at(-distance)) / (2 * distance * length * length) - 1) < 2e-3);
  }
}

TEST_CASE("that model gives the one-worker step under every plan, and sends the plan's bytes", "[same-run]") {
  for (const Recipe& recipe :
       {Recipe{.batch = kSamples}, Recipe{.batch = kSamples, .microbatches = 2, .clip_norm = 0.1}}) {
    const ModelGraphs graphs(every_kind_of_tensor, recipe);
    const StartingWeights weights(graphs.planned(), 1);
    const OneStep alone = step_once(graphs, data_parallel_plan(*graphs.planned().graph, {}), weights);
    REQUIRE(alone.output.results.at("scores").shape == Shape{kSamples, 4});
    for (const int workers : {2, 3, 6}) {
      for (const Strategy strategy : strategies_to_try(workers, 10)) {
        CAPTURE(recipe.microbatches, workers, strategy.name());
        const Plan plan = make_plan(graphs.workload(), {factor_devices(workers), strategy}).plan;
        const OneStep tiled = step_once(graphs, plan, weights);
        CHECK(std::abs(tiled.output.loss / alone.output.loss - 1) < 1e-5);
        CHECK(compare(tiled.output.results, alone.output.results).front().error < 1e-5);
        CHECK(compare(tiled.changes, alone.changes).front().error < 1e-3);
        CHECK(tiled.output.bytes_sent == predict_traffic(graphs.workload(), plan).total);
      }
    }
  }
}

TEST_CASE("a cast rounds and saturates, and its type sets the bytes that are sent", "[ops]") {
  HostTensor x({2, 4});
  x.values = {-3.75F, 0.5F, 255.5F, 257, 259, 3e9F, -3e9F, 1.00390625F};
  const std::map<ElementType, std::vector<float>> expected = {
      {ElementType::BFloat16, {-3.75F, 0.5F, 256, 256, 260, 0x1.66p31F, -0x1.66p31F, 1}},
      {ElementType::Int32, {-3, 0, 255, 257, 259, 0x1p31F, -0x1p31F, 1}},
      {ElementType::UInt8, {0, 0, 255, 255, 255, 255, 0, 1}}};
  for (const auto& [type, values] : expected) {
    Graph graph;
    graph.add_result(cast(cast(graph.input("x", x.shape), type), ElementType::Float32));
    // From rows to columns, so half of the elements move.
    const Plan plan{{2}, {{0}, {1}}};
    Executor executor(make_backend_under_test(2), {lower(graph, plan)});
    executor.start(0, {}, TensorFeed({{"x", x}}));
    const StepResult& result = executor.finish();
    CAPTURE(name_of(type));
    CHECK(result.results[0].values == values);
    CHECK(result.bytes_sent == 4 * element_bytes(type));
    CHECK(predict_traffic(graph, plan).total == result.bytes_sent);
  }
}

}  // namespace

}  // namespace soybean
