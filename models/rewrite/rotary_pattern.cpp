#include <cmath>

#include "models/rewrite/patterns.h"
#include "models/rewrite/probe.h"
#include "models/rewrite/views.h"
#include "ops/kernels/form.h"
#include "ops/ops.h"
#include "ops/rotary/rotary_body.h"

namespace soybean {

namespace {

/// Whether `turned` is the second half of each head of x, negated, and then the first.
bool is_quarter_turn(Tensor turned, Tensor x) {
  const std::vector<int> last = {static_cast<int>(x.shape().size()) - 1};
  const int64_t half = x.shape().back() / 2;
  const auto is_half = [&](Tensor part, int64_t first) {
    const Form form = form_of(part);
    return form.kind == Form::Kind::Slice && form.dims == last && std::llround(form.number) == first &&
           part.shape().back() == half && input_of(part).id() == x.id();
  };
  if (form_of(turned).kind != Form::Kind::Concat || turned.shape() != x.shape() || !is_half(input_of(turned, 1), 0) ||
      !form_of(input_of(turned)).value)
    return false;
  const Tensor second = input_of(input_of(turned));
  const std::optional<Probe> found = probe(input_of(turned), second, {1, -3, 0});
  return is_half(second, half) && found && are_close(found->values, {-1, 3, 0});
}

/// Those that give both tables, which have a row for each place; or none.
std::vector<double> frequencies_of(const HostTensor& cosines, const HostTensor& sines) {
  const int64_t width = cosines.shape.back();
  std::vector<double> frequencies(width / 2);
  for (int64_t j = 0; j < width / 2 && cosines.shape[0] > 1; ++j)
    frequencies[j] = std::atan2(double{sines.values[width + j]}, double{cosines.values[width + j]});
  for (int64_t i = 0; i < std::ssize(cosines.values); ++i) {
    const int64_t place = i / width;
    const double angle = static_cast<double>(place) * frequencies[i % (width / 2)];
    // The tables' own angles were rounded to float32.
    const double error = std::hypot(cosines.values[i] - std::cos(angle), sines.values[i] - std::sin(angle));
    if (!(error <= 3e-7 * (1 + std::abs(angle)))) return {};
  }
  return frequencies;
}

/// Whether it is one of the step's inputs, in a shape that gives each token of x[n, t, h, d] a row.
bool is_fed_table(Tensor table, const Shape& x) {
  if (x.size() != 4 || table.shape() != Shape{x[0], x[1], 1, x[3]}) return false;
  while (form_of(table).kind == Form::Kind::Reshape) table = input_of(table);
  return table.graph().tensor(table.id()).kind == TensorKind::Input;
}

}  // namespace

std::optional<Match> match_rotary(Tensor root, const FixedValues& fixed) {
  const Shape shape = root.shape();
  if (form_of(root).kind != Form::Kind::Add || shape.size() < 3 || shape.size() > 4 || shape.back() % 2 != 0 ||
      shape.back() > 2 * kMostFrequencies)
    return std::nullopt;
  std::array<Tensor, 2> factors;
  for (size_t i = 0; i < 2; ++i) {
    if (form_of(input_of(root, i)).kind != Form::Kind::Multiply) return std::nullopt;
    factors[i] = input_of(input_of(root, i), 1);
  }
  const Tensor x = input_of(input_of(root));
  if (x.shape() != shape || !is_quarter_turn(input_of(input_of(root, 1)), x)) return std::nullopt;
  const auto by_token = [shape](Tensor y) {
    return folded_reshape(y, {shape[0], shape[1], volume(y.shape()) / (shape[0] * shape[1])});
  };
  if (is_fed_table(factors[0], shape) && is_fed_table(factors[1], shape)) {
    const auto build = [=](const Tensors& in) {
      return ops::reshape(ops::rotary_by_tables(by_token(in[0]), by_token(in[1]), by_token(in[2])), shape);
    };
    return Match{{x, factors[0], factors[1]}, build};
  }
  Shape table(shape.begin() + 1, shape.end());
  if (shape.size() == 4) table[1] = 1;
  const std::array tables = {fixed(factors[0]), fixed(factors[1])};
  if (std::ranges::any_of(tables, [&](const HostTensor* own) { return own == nullptr || own->shape != table; }))
    return std::nullopt;
  const std::vector<double> frequencies = frequencies_of(*tables[0], *tables[1]);
  if (frequencies.empty()) return std::nullopt;
  return Match{{x}, [=](const Tensors& in) { return ops::reshape(ops::rotary(by_token(in[0]), frequencies), shape); }};
}

}  // namespace soybean
