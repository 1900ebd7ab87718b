#include "engine/core/random.h"
#include "tests/support/backend_under_test.h"
#include "tests/support/catch.h"
#include "tests/support/samples.h"
#include "tests/training/language_step.h"
#include "tiling/lower/lower.h"
#include "tiling/plan/baselines.h"

namespace soybean {
namespace {

/// Rows of `length` with documents of these lengths, and then padding. The words follow the documents' order alone.
NamedTensors rows_of(const std::vector<Shape>& rows, int64_t length) {
  NamedTensors inputs;
  for (const char* name : {"ids", "places", "labels", "segments"})
    inputs[name] = HostTensor({std::ssize(rows), length});
  std::ranges::fill(inputs["labels"].values, -100.0F);
  int64_t word = 0;
  for (int64_t row = 0; row < std::ssize(rows); ++row) {
    int64_t at = row * length;
    for (size_t document = 0; document < rows[row].size(); ++document) {
      for (int64_t place = 0; place < rows[row][document]; ++place, ++at, ++word) {
        inputs["ids"].values[at] = static_cast<float>(Random(1).below(word, 19));
        inputs["labels"].values[at] = static_cast<float>(Random(2).below(word, 19));
        inputs["places"].values[at] = static_cast<float>(place);
        inputs["segments"].values[at] = static_cast<float>(document + 1);
      }
    }
  }
  return inputs;
}

TEST_CASE("a packed row gives the loss and gradients of its documents run apart, under any plan", "[transformers]") {
  // Documents that share a block, fill one, and span several, on the CPU and on a GPU.
  constexpr int64_t kLength = 290;
  const std::vector<Shape> packed_rows = {{3, 1, 5, 270, 11}, {128, 17, 140}};
  std::vector<Shape> own_rows;
  for (const Shape& row : packed_rows) {
    for (const int64_t document : row) own_rows.push_back({document});
  }
  for (LanguageBlock block :
       {LanguageBlock{{4, 2, true}, kLength}, LanguageBlock{{2, 2, true, {}, 0, "", 20}, kLength, 4, true}}) {
    const ModelGraphs apart = block.graphs(std::ssize(own_rows));
    const SmallRun expected = train_one_step(apart, data_parallel_plan(*apart.planned().graph, {}), make_cpu_backend(1),
                                             rows_of(own_rows, kLength));
    block.is_packed = true;
    for (const int workers : {1, 2, 3, 4}) {
      for (const Strategy strategy : strategies_to_try(workers, 3)) {
        CAPTURE(block.attention.window, workers, strategy.name());
        ModelGraphs packed = block.graphs(std::ssize(packed_rows));
        const Plan plan = plan_freely(packed, workers, strategy);
        packed.follow(plan);
        check_same_run(train_one_step(packed, plan, make_backend_under_test(workers), rows_of(packed_rows, kLength)),
                       expected);
      }
    }
  }
}

TEST_CASE("a head that keeps its scores in spare memory gives the same step", "[transformers]") {
  const ModelGraphs graphs = LanguageBlock{.attention = {2, 2, true}, .length = 40, .words = 1003}.graphs(2);
  const NamedTensors inputs = rows_of({{40}, {31}}, 40);
  for (const Strategy strategy : {Strategy{Strategy::Kind::Data}, Strategy{Strategy::Kind::Tensor}}) {
    const Plan plan = plan_freely(graphs, 2, strategy);
    const RunnerOptions roomy{.own_memory = [](int) { return int64_t{1} << 30U; }};
    check_same_run(train_one_step(graphs, plan, make_backend_under_test(2), inputs, roomy),
                   train_one_step(graphs, plan, make_cpu_backend(2), inputs));

    const int64_t planned = ArenaSize(std::vector{lower(*graphs.planned().graph, plan)}, 0).total(2);
    for (const int64_t spare : {1 << 10, 1 << 20}) {
      Runner runner(graphs, plan, only(make_backend_under_test(2)),
                    {.own_memory = [=](int) { return planned + spare; }});
      const auto keeps = [](const Buffer& buffer) { return buffer.name.starts_with("kept by"); };
      CHECK(std::ranges::any_of(runner.executor().program(0).devices[0].buffers, keeps) == (spare > 1 << 10));
    }
  }
}

}  // namespace
}  // namespace soybean
