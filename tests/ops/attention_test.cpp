#include <cmath>

#include "engine/graph/graph.h"
#include "ops/ops.h"
#include "tests/ops/formulas.h"
#include "tests/ops/op_cases.h"
#include "tests/support/catch.h"
#include "tests/support/samples.h"

namespace soybean {
namespace {

OpCase attention_case(const std::string& name, const ops::AttentionSettings& settings, int64_t queries, int64_t keys,
                      const std::vector<float>& mask = {}, const std::vector<float>& segments = {}) {
  constexpr int64_t kWidth = 2;
  const Shape q = {2, queries, settings.heads * kWidth};
  const Shape k = {2, keys, settings.kv_heads * kWidth};
  std::vector<HostTensor> inputs = {gaussian(q, 10), gaussian(k, 11), gaussian(k, 12)};
  if (!mask.empty()) inputs.push_back(holding({2, keys}, mask));
  if (!segments.empty()) inputs.push_back(holding({2, keys}, segments));
  const Array kept = reference::dropout(tabulate({2, settings.heads, queries, keys}, [](const Shape&) { return 1; }),
                                        settings.dropout, settings.key, kCaseState);
  const auto element = [=](Given in, const Shape& at) {
    const int64_t head = at[2] / kWidth;
    const int64_t shared = head / (settings.heads / settings.kv_heads) * kWidth;
    double weights = 0;
    double sum = 0;
    for (int64_t s = 0; s < (settings.causal ? at[1] + 1 : keys); ++s) {
      if (!mask.empty() && mask[at[0] * keys + s] == 0) continue;
      if (!segments.empty() && segments[at[0] * keys + s] != segments[at[0] * keys + at[1]]) continue;
      if (settings.window > 0 && std::abs(s - at[1]) >= settings.window) continue;
      double score = 0;
      for (int64_t d = 0; d < kWidth; ++d)
        score += element_at(in[0], {at[0], at[1], head * kWidth + d}) * element_at(in[1], {at[0], s, shared + d});
      const double weight = std::exp(score * settings.scale.value_or(std::sqrt(0.5)));
      weights += weight;
      sum += weight * kept.at(at[0], head, at[1], s) * element_at(in[2], {at[0], s, shared + at[2] % kWidth});
    }
    return weights > 0 ? sum / weights : 0;
  };
  return {name,
          inputs,
          [=](const Tensors& in) {
            return ops::attention(in[0], in[1], in[2], settings, mask.empty() ? Tensor() : in[3],
                                  segments.empty() ? Tensor() : in.back());
          },
          [=](Given in) { return tabulate(q, [&](const Shape& at) { return element(in, at); }); },
          3,
          inputs.size() - 3};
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
