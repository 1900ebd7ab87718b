// Frozen weights in 16 and 4 bits.

#include "ops/ops.h"
#include "tests/support/backend_under_test.h"
#include "tests/support/catch.h"
#include "tests/support/samples.h"
#include "tests/training/language_step.h"
#include "tiling/plan/baselines.h"

namespace soybean {
namespace {

/// Without `is_stored`, the same values are in float32.
ModelGraphs frozen_model(ElementType halves, bool is_stored, ElementType precision) {
  const auto model = [=](Builder& builder) {
    const auto frozen = [&](const char* name, const Shape& shape, ElementType type) {
      builder.layer(name);
      const StoredSample sample(shape, type, shape[0]);
      const bool has_words = is_stored && sample.form.is_nf4();
      const auto value = std::make_shared<HostTensor>(has_words ? sample.stored : sample.values);
      const Tensor own = builder.declare({.name = name,
                                          .shape = value->shape,
                                          .learned = false,
                                          .value = value,
                                          .stored = is_stored ? type : ElementType::Float32});
      return has_words ? ops::from_nf4(own, sample.form.block()) : own;
    };
    const auto tokens = [&](const char* name) { return builder.input(name, {5}, {.type = ElementType::Int32}); };
    const Tensor table = frozen("table", {19, 24}, halves);
    Tensor x = ops::embedding(tokens("ids"), table);
    builder.layer("trained");
    x = linear(x, builder.parameter("weight", {192, 24}, 0.5));
    x = tanh(linear(x, frozen("wide", {40, 192}, ElementType::Int32)));
    x = tanh(linear(x, frozen("halves", {20, 40}, halves)));
    // Other ops read its values.
    x = linear(x, tanh(frozen("narrow", {24, 20}, ElementType::Int32)));
    builder.layer("loss");
    const Tensor labels = tokens("labels");
    builder.loss(ops::head_losses(x, table, labels), labels);
  };
  return {model, {.batch = 6}, Mode::Training, precision};
}

NamedTensors word_rows() {
  NamedTensors inputs = {{"ids", HostTensor({6, 5})}, {"labels", HostTensor({6, 5})}};
  for (int i = 0; i < 30; ++i) {
    inputs["ids"].values[i] = static_cast<float>(i * 7 % 19);
    inputs["labels"].values[i] = static_cast<float>(i * 11 % 19);
  }
  return inputs;
}

SmallRun step_on_one_cpu(const ModelGraphs& graphs) {
  return train_one_step(graphs, data_parallel_plan(*graphs.planned().graph, {}), make_cpu_backend(1), word_rows());
}

TEST_CASE("frozen weights in 16 and 4 bits give the step of their values in float32, under any plan",
          "[transformers]") {
  for (const int workers : {1, 2, 3, 4, 5}) {
    const ElementType halves = workers % 2 == 0 ? ElementType::BFloat16 : ElementType::Float16;
    const SmallRun expected = step_on_one_cpu(frozen_model(halves, false, ElementType::Float32));
    for (const Strategy strategy : strategies_to_try(workers, 6)) {
      CAPTURE(workers, strategy.name());
      ModelGraphs graphs = frozen_model(halves, true, ElementType::Float32);
      const Plan plan = plan_freely(graphs, workers, strategy);
      graphs.follow(plan);
      check_same_run(train_one_step(graphs, plan, make_backend_under_test(workers), word_rows()), expected);
    }
  }
}

TEST_CASE("frozen weights in 16 and 4 bits serve products in bfloat16", "[bf16]") {
  const SmallRun expected = step_on_one_cpu(frozen_model(ElementType::Float16, false, ElementType::Float32));
  const std::vector<float>& update = expected.updates.at("trained.weight").values;
  for (const Strategy strategy : strategies_to_try(2, 3)) {
    CAPTURE(strategy.name());
    ModelGraphs graphs = frozen_model(ElementType::Float16, true, ElementType::BFloat16);
    const Plan plan = plan_freely(graphs, 2, strategy);
    graphs.follow(plan);
    const SmallRun run = train_one_step(graphs, plan, make_backend_under_test(2), word_rows());
    CHECK(relative_error(run.updates.at("trained.weight").values, {update.begin(), update.end()}) < 0.03);
  }
}

}  // namespace
}  // namespace soybean
