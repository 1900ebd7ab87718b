#include <unistd.h>

#include "soybean/soybean.h"
#include "tests/support/catch.h"
#include "tests/support/samples.h"

namespace soybean {
namespace {

Tensor small_residual(Tensor x, Builder& builder) {
  builder.layer("conv");
  const Tensor y = conv(x, builder.parameter("weight", {2, 2, 3, 3}, 0.3), {{{3, 1, 1}, {3, 1, 1}}});
  builder.layer("bn");
  const BatchNormTensors bn{builder.parameter("weight", {2}, 0, 1), builder.parameter("bias", {2}, 0),
                            builder.statistic("running_mean", {2}, 0), builder.statistic("running_var", {2}, 1)};
  const Tensor sum = add(x, builder.training() ? batch_norm(y, bn, 1e-5, 0.1) : frozen_batch_norm(y, bn, 1e-5));
  builder.layer("fc");
  return linear(flatten(tanh(sum)), builder.parameter("weight", {3, 40}, 0.2));
}

Settings settings_for(int workers) {
  return {.input = {2, 5, 4}, .batch = 4, .cpu_workers = workers, .strategy = "random:2"};
}

TEST_CASE("a trainer on three workers plans, trains, saves and predicts as one does", "[api]") {
  Trainer one(small_residual, settings_for(1));
  Trainer three(small_residual, settings_for(3));
  CHECK(three.plan().bytes_per_step == plan_model(small_residual, settings_for(3)).bytes_per_step);
  const HostTensor start = one.get("conv.weight");
  for (uint64_t step = 0; step < 3; ++step) {
    const StepSummary summary = three.step(gaussian({4, 2, 5, 4}, step), {0, 2, 1, 1}, 0.1);
    CHECK(std::abs(summary.loss - one.step(gaussian({4, 2, 5, 4}, step), {0, 2, 1, 1}, 0.1).loss) < 1e-4);
    CHECK(summary.bytes_sent == three.plan().bytes_per_step);
  }
  CHECK(one.get("conv.weight").values != start.values);

  const std::filesystem::path path = std::filesystem::temp_directory_path() / fmt::format("soybean-api-{}", getpid());
  three.save(path);
  Settings wider = settings_for(2);
  wider.batch = 7;
  Trainer loaded(small_residual, wider);
  loaded.load(path);
  std::filesystem::remove(path);
  const HostTensor samples = gaussian({7, 2, 5, 4}, 9);
  CHECK(compare({{"scores", three.predict(samples)}}, {{"scores", one.predict(samples)}}).front().error < 1e-4);
  CHECK(compare({{"scores", loaded.predict(samples)}}, {{"scores", one.predict(samples)}}).front().error < 1e-4);
  one.set("fc.weight", HostTensor({3, 40}));
  CHECK(one.predict(samples).values == std::vector<float>(21));
}

TEST_CASE("a trainer refuses bad arguments, and goes on working", "[api]") {
  Trainer trainer(small_residual, settings_for(2));
  const HostTensor samples = gaussian({4, 2, 5, 4}, 0);
  CHECK_THROWS_AS(trainer.step(gaussian({3, 2, 5, 4}, 0), {0, 1, 2}, 0.1), InputError);
  CHECK_THROWS_AS(trainer.step(samples, {0, 1, 2, 3}, 0.1), InputError);
  CHECK_THROWS_AS(trainer.get("conv.wieght"), InputError);
  CHECK_THROWS_AS(trainer.set("fc.weight", HostTensor({40, 3})), InputError);
  CHECK_THROWS_AS(Trainer(small_residual, settings_for(0)), InputError);
  const auto twice = [](Tensor x, Builder& builder) { return small_residual(small_residual(x, builder), builder); };
  CHECK_THROWS_AS(Trainer(twice, settings_for(1)), InputError);
  CHECK(trainer.step(samples, {0, 1, 2, 2}, 0.1).loss > 0);
}

}  // namespace
}  // namespace soybean
