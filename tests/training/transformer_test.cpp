#include <filesystem>
#include <string>
#include <vector>

#include "tests/support/backend_under_test.h"
#include "tests/support/catch.h"
#include "tests/training/small_run.h"
#include "tiling/plan/baselines.h"
#include "train/run/choose_data.h"
#include "train/run/choose_model.h"

namespace soybean {

namespace {

constexpr std::array kTransformerCases = {"gpt2", "llama_grouped", "llama_one_head", "vit"};

/// A folder of tests/fixtures/transformers, with the recipe that its script used.
struct TransformerCase {
  std::filesystem::path folder;
  Model model;
  DataParts data;

  explicit TransformerCase(const std::string& name, std::vector<std::string> overrides = {})
      : folder("tests/fixtures/transformers/" + name) {
    overrides.insert(overrides.begin(), "train={batch: 5, clip_norm: 0.5, optimizer: {type: sgd, lr: 0.2}}");
    model = choose_model({.model = folder / "config.json",
                          .batch = {},
                          .epochs = {},
                          .lr = {},
                          .overrides = overrides,
                          .freeze = {},
                          .classes = {},
                          .weights = {},
                          .recipe = {},
                          .context = {}});
    const DataChoice choice{folder / "data.safetensors", {}, {}};
    data = choose_data(choice, choose_data_request(choice, Devices({"cpu:1"}, std::make_shared<Job>()), model));
    model = fitted_to_rows(model, data);
  }

  StartingWeights weights() const { return {build_network(model, 5), 0, folder, false}; }

  Plan plan(int workers, Strategy strategy) const { return plan_freely(graphs_of(model), workers, strategy); }

  SmallRun run(const Plan& chosen, std::unique_ptr<Backend> backend) const {
    return train_five_steps(model, chosen, std::move(backend), *data.train, weights(), false);
  }
};

TEST_CASE("transformers of awkward sizes give transformers' losses, norms and updates under every plan",
          "[transformers]") {
  for (const char* name : kTransformerCases) {
    // With two micro-batches, the labels that count are uneven between those too.
    for (const int microbatches : {1, 2}) {
      const TransformerCase tested(name, {"train.microbatches=" + std::to_string(microbatches)});
      const SmallRun expected = recorded_run(tested.folder, "model.safetensors");
      for (const int workers : microbatches == 1 ? std::vector{1, 2, 3, 4, 5, 6, 7} : std::vector{1, 3}) {
        for (const Strategy strategy : strategies_to_try(workers, microbatches == 1 ? 3 : 1)) {
          CAPTURE(name, microbatches, workers, strategy.name());
          check_same_run(tested.run(tested.plan(workers, strategy), make_backend_under_test(workers)), expected);
        }
      }
    }
  }
}

TEST_CASE("attention that is split by batch, head or query gives one device's run, dropout included",
          "[transformers]") {
  for (const auto& [name, key] : {std::pair("gpt2", "attn_pdrop"),
                                  {"llama_grouped", "attention_dropout"},
                                  {"llama_one_head", "attention_dropout"},
                                  {"vit", "attention_probs_dropout_prob"}}) {
    const std::string dropout = fmt::format("config.{}=0.3", key);
    const TransformerCase whole(name, {dropout});
    const SmallRun expected = whole.run(whole.plan(1, {}), make_cpu_backend(1, 1));
    REQUIRE(std::abs(expected.losses[0] - recorded_run(whole.folder, "model.safetensors").losses[0]) > 1e-3);
    const TransformerCase tested(name, {dropout, "train.microbatches=2"});
    const ModelGraphs graphs = graphs_of(tested.model);
    const std::vector<Group>& groups = graphs.planned().graph->groups();
    for (const auto& [index, workers] : {std::pair("n", 2), {"g", 2}, {"g", 4}, {"g", 5}, {"t", 3}}) {
      CAPTURE(name, index, workers);
      Plan plan = tested.plan(workers, {Strategy::Kind::Tensor});
      for (size_t i = 0; i < groups.size(); ++i) {
        if (groups[i].op == "attention" || (groups[i].op == "rotary" && *index == 't'))
          std::ranges::fill(plan.splits[i], groups[i].indices.find(index));
      }
      check_same_run(tested.run(plan, make_backend_under_test(workers)), expected);
    }
  }
}

TEST_CASE("transformers pass verify under bfloat16", "[transformers]") {
  for (const char* name : kTransformerCases) {
    const TransformerCase tested(name);
    for (const Strategy strategy : {Strategy{Strategy::Kind::Tensor}, Strategy{Strategy::Kind::Random, 1}}) {
      const Verification result = verify_model(tested.model, tested.plan(3, strategy), make_backend_under_test(3),
                                               tested.weights(), 1, ElementType::BFloat16);
      CAPTURE(name, strategy.name(), result.differences.front().name, result.differences.front().error);
      CHECK(result.passed());
    }
  }
}

}  // namespace

}  // namespace soybean
