#include <algorithm>
#include <cmath>

#include "engine/graph/graph.h"
#include "ops/ops.h"
#include "tests/ops/formulas.h"
#include "tests/ops/op_cases.h"
#include "tests/support/catch.h"
#include "tests/support/samples.h"

namespace soybean {
namespace {

using ExpertPairs = ops::ExpertsSettings::Pairs;
using ExpertActivation = ops::ExpertsSettings::Activation;

double unit_of(const ops::ExpertsSettings& settings, double g, double u) {
  const double limit = settings.limit;
  g = std::min(g, limit);
  const double factor = settings.pairs == ExpertPairs::None ? 1 : std::clamp(u, -limit, limit) + settings.shift;
  if (settings.activation == ExpertActivation::Gelu) return factor * g * std::erfc(-g / std::sqrt(2)) / 2;
  if (settings.activation == ExpertActivation::SelfGate)
    return factor * g / (1 + std::exp(-settings.a * g - settings.b * g * g * g));
  return factor * std::max(g, 0.0) * (settings.activation == ExpertActivation::SquaredRelu ? g : 1);
}

/// Six tokens each choose two of three experts. `ranks` are those of any adapters.
OpCase experts_case(const std::string& name, const ops::ExpertsSettings& settings, bool has_bias,
                    const std::vector<float>& chosen, std::array<int64_t, 2> ranks = {}) {
  constexpr int64_t kChannels = 3;
  const int64_t parts = settings.pairs == ExpertPairs::Halves ? 2 : 1;
  const int64_t step = settings.pairs == ExpertPairs::Interleaved ? 2 : 1;
  const int64_t width = step * settings.hidden;
  const Shape x = {2, 3, kChannels};
  std::vector inputs = {
      gaussian(x, 1), gaussian({2, 3, 2}, 2),
      gaussian(settings.transposed ? Shape{3, kChannels, parts, width} : Shape{3, parts, width, kChannels}, 3),
      gaussian(settings.transposed ? Shape{3, settings.hidden, kChannels} : Shape{3, kChannels, settings.hidden}, 4)};
  if (has_bias) inputs.push_back(gaussian({3, parts, width}, 5));
  const size_t on_up = inputs.size();
  if (ranks[0] > 0)
    inputs.insert(inputs.end(), {gaussian({3, ranks[0], kChannels}, 6), gaussian({3, ranks[0], parts, width}, 7)});
  const size_t on_down = inputs.size();
  if (ranks[1] > 0)
    inputs.insert(inputs.end(), {gaussian({3, ranks[1], settings.hidden}, 8), gaussian({3, ranks[1], kChannels}, 9)});
  inputs.push_back(holding({2, 3, 2}, chosen));
  const auto element = [=](Given in, const Shape& at) {
    double sum = 0;
    for (int64_t choice = 0; choice < 2; ++choice) {
      const auto e = static_cast<int64_t>(element_at(in.back(), {at[0], at[1], choice}));
      const auto product = [&](int64_t part, int64_t row) {
        double value = has_bias ? element_at(in[4], {e, part, row}) : 0;
        for (int64_t c = 0; c < kChannels; ++c) {
          double weight = element_at(in[2], settings.transposed ? Shape{e, c, part, row} : Shape{e, part, row, c});
          for (int64_t r = 0; r < ranks[0]; ++r)
            weight += element_at(in[on_up], {e, r, c}) * element_at(in[on_up + 1], {e, r, part, row});
          value += element_at(in[0], {at[0], at[1], c}) * weight;
        }
        return value;
      };
      for (int64_t h = 0; h < settings.hidden && e < 3; ++h) {
        double weight = element_at(in[3], settings.transposed ? Shape{e, h, at[2]} : Shape{e, at[2], h});
        for (int64_t r = 0; r < ranks[1]; ++r)
          weight += element_at(in[on_down], {e, r, h}) * element_at(in[on_down + 1], {e, r, at[2]});
        sum += element_at(in[1], {at[0], at[1], choice}) * weight *
               unit_of(settings, product(0, step * h), product(parts - 1, step * h + step - 1));
      }
    }
    return sum;
  };
  return {name,
          inputs,
          [=](const Tensors& in) {
            const auto adapter = [&](int64_t rank, size_t at) {
              return rank > 0 ? ops::ExpertsAdapter{in[at], in[at + 1]} : ops::ExpertsAdapter();
            };
            return ops::experts(in[0], in.back(), in[1], in[2], in[3], settings, has_bias ? in[4] : Tensor(),
                                adapter(ranks[0], on_up), adapter(ranks[1], on_down));
          },
          [=](Given in) { return tabulate(x, [&](const Shape& at) { return element(in, at); }); },
          inputs.size() - 1,
          1};
}

TEST_CASE("experts and their gradients match the reference under every split", "[ops]") {
  const std::vector<float> mixed = {0, 1, 2, 0, 1, 2, 2, 1, 0, 3, 1, 1};
  const std::vector<float> all_to_one(12, 1);
  const std::vector<float> none_to_one = {0, 2, 2, 0, 2, 0, 0, 2, 2, 2, 2, 0};
  for (const OpCase& op : {
           experts_case("gated experts", {4}, false, mixed),
           experts_case("all tokens to one expert", {4, ExpertPairs::Halves, ExpertActivation::Gelu}, true, all_to_one),
           experts_case("interleaved and clipped experts",
                        {3, ExpertPairs::Interleaved, ExpertActivation::SelfGate, 1.7F, 0.1F, 1.5F, 1, true}, true,
                        none_to_one),
           experts_case("plain experts", {6, ExpertPairs::None, ExpertActivation::SquaredRelu}, false, none_to_one),
           experts_case("transposed experts", {.hidden = 2, .activation = ExpertActivation::Relu, .transposed = true},
                        false, mixed, {0, 2}),
           experts_case("experts with adapters", {2, ExpertPairs::Interleaved}, true, none_to_one, {2, 1}),
       }) {
    CAPTURE(op.name);
    check_case(op);
  }
  check_case(experts_case("experts in bfloat16", {4}, true, mixed), ElementType::BFloat16);
  check_case(experts_case("an adapter in bfloat16", {2}, false, mixed, {1, 0}), ElementType::BFloat16);
}

TEST_CASE("experts refuse weights that do not fit their settings", "[ops]") {
  Graph graph;
  const Tensor x = graph.input("x", {5, 4});
  const Tensor chosen = graph.input("chosen", TensorType{{5, 4}, ElementType::Int32});
  CHECK_FAILS(InputError, "must have shapes [3, 2, 6, 4] and [3, 4, 6]",
              ops::experts(x, chosen, x, graph.input("up", {3, 1, 6, 4}), graph.input("down", {3, 4, 6}), {6}));
}

}  // namespace
}  // namespace soybean
