#include "tests/training/language_step.h"

#include "ops/ops.h"
#include "tests/support/tensor_feed.h"
#include "train/save_weights.h"

namespace soybean {

ModelGraphs LanguageBlock::graphs(int64_t batch, ElementType precision) const {
  const auto model = [*this](Builder& builder) {
    const auto tokens = [&](const char* name) { return builder.input(name, {length}, {.type = ElementType::Int32}); };
    const auto weight = [&](const char* name, const Shape& shape) { return builder.parameter(name, shape, 0.4); };
    const int64_t features = attention.heads * head_width;
    const int64_t shared = attention.kv_heads * head_width;
    builder.layer("words");
    const Tensor table = weight("table", {words, features});
    const Tensor x = add(ops::embedding(tokens("ids"), table),
                         ops::embedding(tokens("places"), weight("places", {length, features})));
    builder.layer("block");
    const Tensors qkv =
        joins_qkv ? ops::unbind(ops::project(x, weight("qkv", {features, 3, features})), 2)
                  : Tensors{linear(x, weight("q", {features, features})), linear(x, weight("k", {shared, features})),
                            linear(x, weight("v", {shared, features}))};
    const Tensor seen = ops::attention(qkv[0], qkv[1], qkv[2], attention, is_padded ? tokens("mask") : Tensor(),
                                       is_packed ? tokens("segments") : Tensor());
    const Tensor y = ops::rms_norm(add(x, linear(seen, weight("out", {features, features}))), {}, 1e-5);
    builder.layer("loss");
    const Tensor labels = tokens("labels");
    builder.loss(ops::head_losses(y, table, labels), labels);
  };
  return {model, {.batch = batch}, Mode::Training, precision};
}

SmallRun train_one_step(const ModelGraphs& graphs, const Plan& plan, std::unique_ptr<Backend> backend,
                        const NamedTensors& inputs, const RunnerOptions& options) {
  Runner runner(graphs, plan, only(std::move(backend)), options);
  runner.executor().poison_scratch();
  const StartingWeights weights(graphs.planned(), 1);
  load_weights(weights, runner.executor());
  runner.start({Mode::Training, graphs.recipe().batch}, {1, 1, 1}, TensorFeed(inputs));
  SmallRun run;
  run.losses = {runner.finish().loss};
  for (const Parameter& parameter : weights.parameters()) {
    if (!parameter.learned) continue;
    HostTensor& update = run.updates[parameter.name] = runner.state().read(parameter.name);
    std::ranges::transform(update.values, weights.value_of(parameter).values, update.values.begin(), std::minus());
  }
  return run;
}

}  // namespace soybean
