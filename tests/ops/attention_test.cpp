#include <cmath>

#include "engine/graph/graph.h"
#include "ops/ops.h"
#include "tests/ops/formulas.h"
#include "tests/ops/op_cases.h"
#include "tests/support/catch.h"
#include "tests/support/samples.h"

namespace soybean {
namespace {

enum class Extra : uint8_t { None, Bias, Sinks };

OpCase attention_case(const std::string& name, const ops::AttentionSettings& settings, int64_t queries, int64_t keys,
                      const std::vector<float>& mask = {}, const std::vector<float>& segments = {},
                      Extra extra = Extra::None) {
  constexpr int64_t kWidth = 2;
  const Shape q = {2, queries, settings.heads * kWidth};
  const Shape k = {2, keys, settings.kv_heads * kWidth};
  std::vector<HostTensor> inputs = {gaussian(q, 10), gaussian(k, 11), gaussian(k, 12)};
  if (extra == Extra::Bias) inputs.push_back(gaussian({2, settings.heads, queries, keys}, 13));
  if (extra == Extra::Sinks) inputs.push_back(gaussian({settings.heads}, 14));
  const size_t floats = inputs.size();
  if (!mask.empty()) inputs.push_back(holding({2, keys}, mask));
  if (!segments.empty()) inputs.push_back(holding({2, keys}, segments));
  const Array kept = reference::dropout(tabulate({2, settings.heads, queries, keys}, [](const Shape&) { return 1; }),
                                        settings.dropout, settings.key, kCaseState);
  const auto element = [=](Given in, const Shape& at) {
    const int64_t head = at[2] / kWidth;
    const int64_t shared = head / (settings.heads / settings.kv_heads) * kWidth;
    double weights = extra == Extra::Sinks ? std::exp(in[3].values[head]) : 0;
    double sum = 0;
    for (int64_t s = 0; s < (settings.causal ? at[1] + 1 : keys); ++s) {
      if (!mask.empty() && mask[at[0] * keys + s] == 0) continue;
      if (!segments.empty() && segments[at[0] * keys + s] != segments[at[0] * keys + at[1]]) continue;
      if (settings.window > 0 && std::abs(s - at[1]) >= settings.window) continue;
      double score = 0;
      for (int64_t d = 0; d < kWidth; ++d)
        score += element_at(in[0], {at[0], at[1], head * kWidth + d}) * element_at(in[1], {at[0], s, shared + d});
      score *= settings.scale.value_or(std::sqrt(0.5));
      if (settings.cap > 0) score = settings.cap * std::tanh(score / settings.cap);
      const double weight = std::exp(score + (extra == Extra::Bias ? in[3].at(at[0], head, at[1], s) : 0));
      weights += weight;
      sum += weight * kept.at(at[0], head, at[1], s) * element_at(in[2], {at[0], s, shared + at[2] % kWidth});
    }
    return weights > 0 ? sum / weights : 0;
  };
  return {name,
          inputs,
          [=](const Tensors& in) {
            return ops::attention(in[0], in[1], in[2], settings, mask.empty() ? Tensor() : in[floats],
                                  segments.empty() ? Tensor() : in.back(), extra == Extra::Bias ? in[3] : Tensor(),
                                  extra == Extra::Sinks ? in[3] : Tensor());
          },
          [=](Given in) { return tabulate(q, [&](const Shape& at) { return element(in, at); }); },
          floats,
          inputs.size() - floats};
}

TEST_CASE("attention and its gradients match the reference under every split, and in bfloat16", "[ops]") {
  for (const OpCase& op : {
           attention_case("causal attention", {6, 3, true}, 7, 7),
           attention_case("attention to other keys", {2, 1, false, 0.4, 0.3, "key"}, 3, 8),
           attention_case("padded attention", {2, 2, true, {}, 0.2, "key"}, 4, 4, {0, 0, 1, 1, 1, 0, 1, 0}),
           attention_case("packed attention", {4, 2, true, {}, 0.2, "key"}, 5, 5, {}, {3, 3, 0, 0, 0, 1, 2, 1, -4, 2}),
           attention_case("packed and padded attention", {2, 1}, 4, 4, {1, 1, 1, 0, 0, 1, 1, 1},
                          {1, 1, 2, 2, 0, 1, 1, 1}),
           attention_case("attention in a causal window", {2, 2, true, {}, 0, "", 3}, 7, 7),
           attention_case("attention in a window past the keys", {2, 1, false, {}, 0, "", 2}, 7, 4),
           attention_case("capped attention", {4, 2, true, {}, 0.2, "key", 0, 0.8}, 5, 5),
           attention_case("biased attention", {4, 2, true, 0.6, 0.2, "key"}, 5, 5, {}, {}, Extra::Bias),
           attention_case("attention with sinks", {4, 2, true}, 4, 4, {0, 1, 1, 1, 1, 1, 1, 0},
                          {1, 1, 2, 2, 0, 1, 1, 1}, Extra::Sinks),
       }) {
    CAPTURE(op.name);
    check_case(op);
    check_case(op, ElementType::BFloat16);
  }
}

TEST_CASE("attention refuses a negative window, and segments where queries and keys differ", "[ops]") {
  Graph graph;
  const Tensor q = graph.input("q", {2, 3, 4});
  const Tensor k = graph.input("k", {2, 5, 4});
  CHECK_FAILS(InputError, "window must be positive", ops::attention(q, k, k, {.window = -1}));
  CHECK_FAILS(InputError, "as many queries as keys", ops::attention(q, k, k, {}, {}, graph.input("segments", {2, 5})));
}

}  // namespace
}  // namespace soybean
