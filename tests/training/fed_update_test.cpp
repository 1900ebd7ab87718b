// What the Python package asks of a back end.

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <string>
#include <vector>

#include "ops/ops.h"
#include "tests/support/backend_under_test.h"
#include "tests/support/catch.h"
#include "tests/training/small_run.h"
#include "tiling/plan/baselines.h"
#include "train/save_weights.h"

namespace soybean {
namespace {

constexpr int64_t kRows = 4;
constexpr int64_t kColumns = 6;
constexpr std::array<const char*, 2> kFedNames = {"first", "second"};

/// Every weight starts at 1. Where x is one number throughout, its gradient is that over `kColumns`.
void two_sums(Builder& builder) {
  const Tensor x = builder.input("x", {kColumns});
  builder.layer("spare");
  builder.statistic("threes", {kRows, kColumns}, 3);
  std::vector<Tensor> terms;
  for (int place = 0; place < 2; ++place) {
    builder.layer(kFedNames[place]);
    const Builder::Parameter weight{.name = kFedNames[place], .shape = {1, kColumns}, .mean = 1, .settings = place};
    terms.push_back(linear(x, builder.declare(weight)));
  }
  builder.loss(scale(mean(add(terms[0], terms[1])), 1.0 / kColumns));
}

class UpdatingFeed final : public Feed {
 public:
  std::array<UpdateSettings, 2> settings;
  const void* ready = nullptr;

  void fill(const std::string& /*name*/, const Box& box, ElementPointer tile) const override {
    std::fill_n(tile.as<float>(), box.volume(), 2.0F);
  }
  const void* on_device(int /*worker*/, const std::string& /*name*/, const Box& /*box*/) const override {
    return ready;
  }
  std::span<const UpdateSettings> updates() const override { return settings; }
};

TEST_CASE("each parameter is updated by the numbers that its step brings", "[same-run]") {
  const ModelGraphs graphs(two_sums, {.batch = kRows, .microbatches = 2, .optimizer = Sgd{.momentum = 1}});
  for (const int workers : {1, 2}) {
    Runner runner(graphs, data_parallel_plan(*graphs.planned().graph, factor_devices(workers)),
                  only(make_backend_under_test(workers)));
    load_weights(StartingWeights(graphs.planned(), 1), runner.executor());
    std::array<double, 2> weights = {1, 1};
    std::array<double, 2> momenta = {};
    // Enough for a GPU to replay a step from each of its slots.
    for (int step = 1; step <= 6; ++step) {
      UpdatingFeed feed;
      for (int place = 0; place < 2; ++place) {
        const auto k = static_cast<float>(step + 7 * place);
        const UpdateSettings& own = feed.settings[place] = {.lr = k / 50, .step = 2, .l2 = k / 90, .momentum = 1 / k};
        momenta[place] = own.momentum * momenta[place] + 2.0 / kColumns + own.l2 * weights[place];
        weights[place] -= own.lr * momenta[place];
      }
      runner.start({Mode::Training, kRows}, {0, step, 0}, feed);
      runner.finish();
    }
    for (int place = 0; place < 2; ++place) {
      CAPTURE(workers, place);
      for (const float value : runner.executor().state().read(kFedNames[place]).values)
        CHECK(std::abs(value - weights[place]) < 1e-5);
    }
  }
}

TEST_CASE("a step in two halves collects any number of gradients, and updates the parameters that it is told to",
          "[same-run]") {
  const auto halves = [](Builder& builder) {
    two_sums(builder);
    builder.split_step({builder.variant() == 1 ? std::set<std::string>() : std::set<std::string>{kFedNames[0]}, 1,
                        builder.variant() == 2});
  };
  for (const int workers : {1, 2, 3}) {
    for (const Strategy strategy : strategies_to_try(workers, 2)) {
      const ElementType precision = workers == 2 ? ElementType::BFloat16 : ElementType::Float32;
      CAPTURE(workers, strategy.name());
      ModelGraphs graphs(halves, {.batch = kRows}, Mode::Training, precision);
      const Plan plan = plan_freely(graphs, workers, strategy);
      graphs.follow(plan);
      Runner runner(graphs, plan, only(make_backend_under_test(workers)));
      runner.prepare({{Mode::Training, kRows, 1}, {Mode::Training, kRows, 2}});
      load_weights(StartingWeights(graphs.planned(), 1), runner.executor());
      const auto run = [&](int variant, const UpdateSettings& settings) {
        UpdatingFeed feed;
        feed.settings.fill(settings);
        runner.start({Mode::Training, kRows, variant}, {0, 1, 0}, feed);
        return runner.finish().grad_norm;
      };
      const double gradient = 2.0 / kColumns;
      const double rounding = precision == ElementType::BFloat16 ? 1e-2 : 1e-5;
      for (int step = 0; step < 3; ++step) {
        run(1, {.momentum = 0, .gradient_scale = 1});
        const double norm = run(1, {.momentum = 0.5F, .gradient_scale = 2}).value_or(0);
        CHECK(std::abs(norm / (2.5 * gradient * std::sqrt(2.0 * kColumns)) - 1) < rounding);
        run(2, {.lr = 0.25F, .step = 2, .gradient_scale = 0.4F});
      }
      for (int place = 0; place < 2; ++place) {
        for (const float value : runner.state().read(kFedNames[place]).values)
          CHECK(std::abs((1 - value) / (0.75 * gradient) - (1 - place)) < 10 * rounding);
        CHECK(runner.state().copies_agree(kFedNames[place]));
      }
    }
  }
}

TEST_CASE("an input may lie in the device's memory", "[same-run]") {
  const ModelGraphs graphs(two_sums, {.batch = kRows});
  Runner runner(graphs, data_parallel_plan(*graphs.planned().graph, {}), only(make_backend_under_test(1)));
  load_weights(StartingWeights(graphs.planned(), 1), runner.executor());
  UpdatingFeed feed;
  for (const StateStore::Lease::Item& item : runner.executor().lease(0).items) {
    if (item.holding->name == "spare.threes") feed.ready = item.holding->tile(0).bytes;
  }
  runner.start({Mode::Training, kRows}, {0, 1, 0}, feed);
  CHECK(std::abs(runner.finish().loss - 6) < 1e-5);
}

}  // namespace
}  // namespace soybean
