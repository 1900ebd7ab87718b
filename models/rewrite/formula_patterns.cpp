#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "models/rewrite/patterns.h"
#include "models/rewrite/probe.h"
#include "ops/kernels/form.h"
#include "ops/ops.h"

namespace soybean {

namespace {

struct KnownActivation {
  double (*value)(double);
  Tensor (*op)(Tensor);
};

constexpr std::array kKnownActivations = {
    KnownActivation{[](double x) { return x * std::erfc(-x / std::numbers::sqrt2) / 2; }, ops::gelu},
    KnownActivation{
        [](double x) { return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2; },
        ops::gelu_tanh},
    KnownActivation{[](double x) { return x / (1 + std::exp(-x)); }, ops::silu}};

struct FoundNorm {
  Tensor x;
  int dim = 0;
  bool centres = false;
  double eps = 0;
  Tensor weight = {};
  Tensor bias = {};

  std::vector<double> of(std::vector<double> values) const {
    const auto count = static_cast<double>(values.size());
    const double mean = centres ? std::accumulate(values.begin(), values.end(), 0.0) / count : 0;
    for (double& value : values) value -= mean;
    const double deviation =
        std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0) / count + eps);
    for (double& value : values) value /= deviation;
    return values;
  }
};

std::optional<FoundNorm> find_plain_norm(Tensor root) {
  for (const Tensor& x : formula_sources(root)) {
    // Beside numbers so small, the divisor is all eps.
    constexpr double kTiny = 1e-15;
    const std::optional<Probe> faint = probe(root, x, {kTiny, -kTiny});
    if (!faint || faint->dim < 0) continue;
    for (const bool centres : {true, false}) {
      const FoundNorm norm{x, faint->dim, centres, std::pow(kTiny / faint->values[0], 2)};
      const auto holds_at = [&](double size) {
        const std::vector values = {0.3 * size, -1.1 * size, 2.9 * size, 0.7 * size, 1.6 * size};
        return are_close(probe(root, x, values).value().values, norm.of(values));
      };
      if (holds_at(1) && holds_at(300) && holds_at(std::sqrt(norm.eps))) return norm;
    }
  }
  return std::nullopt;
}

std::optional<FoundNorm> find_norm(Tensor root, bool may_have_bias) {
  const Form::Kind kind = form_of(root).kind;
  const bool is_bias = kind == Form::Kind::Add && may_have_bias;
  for (size_t i = 0; i < 2 && (is_bias || kind == Form::Kind::Multiply) && !root.shape().empty(); ++i) {
    const Tensor vector = input_of(root, i);
    const Tensor other = input_of(root, 1 - i);
    if (vector.shape() != Shape{root.shape().back()} || other.shape() != root.shape()) continue;
    std::optional<FoundNorm> norm = is_bias ? find_norm(other, false) : find_plain_norm(other);
    if (!norm || norm->dim + 1 != std::ssize(root.shape()) || (is_bias && !norm->centres)) continue;
    (is_bias ? norm->bias : norm->weight) = vector;
    return norm;
  }
  return find_plain_norm(root);
}

}  // namespace

std::optional<Match> match_activation(Tensor root) {
  const std::vector<double> points = {-40, -7, -3.1, -1.9, -0.8, -0.2, 0, 0.1, 0.6, 1.3, 2.2, 2.9, 4.5, 9, 300, 1e5};
  for (const Tensor& x : formula_sources(root)) {
    const std::optional<Probe> found = probe(root, x, points);
    if (!found || found->dim >= 0 || root.graph().producer(root.id()).inputs == std::vector{x.id()}) continue;
    for (const KnownActivation& known : kKnownActivations) {
      std::vector<double> expected = points;
      for (double& value : expected) value = known.value(value);
      if (are_close(found->values, expected))
        return Match{{x}, [op = known.op](const Tensors& in) { return op(in[0]); }};
    }
  }
  return std::nullopt;
}

std::optional<Match> match_norm(Tensor root) {
  const std::optional<FoundNorm> norm = find_norm(root, true);
  if (!norm) return std::nullopt;
  const auto build = [dim = norm->dim, centres = norm->centres, eps = norm->eps](const Tensors& in) {
    const Tensor rows = ops::move_dim(in[0], dim, -1);
    return ops::move_dim(centres ? ops::layer_norm(rows, in[1], in[2], eps) : ops::rms_norm(rows, in[1], eps), -1, dim);
  };
  return Match{{norm->x, norm->weight, norm->bias}, build};
}

}  // namespace soybean
