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

}  // namespace

std::optional<Match> match_rotary(Tensor root, const FixedValues& fixed) {
  const Shape shape = root.shape();
  if (form_of(root).kind != Form::Kind::Add || shape.size() < 3 || shape.size() > 4 || shape.back() % 2 != 0 ||
      shape.back() > 2 * kMostFrequencies)
    return std::nullopt;
  Shape table(shape.begin() + 1, shape.end());
  if (shape.size() == 4) table[1] = 1;
  std::array<const HostTensor*, 2> tables{};
  for (size_t i = 0; i < 2; ++i) {
    if (form_of(input_of(root, i)).kind != Form::Kind::Multiply) return std::nullopt;
    tables[i] = fixed(input_of(input_of(root, i), 1));
    if (tables[i] == nullptr || tables[i]->shape != table) return std::nullopt;
  }
  const Tensor x = input_of(input_of(root));
  if (x.shape() != shape || !is_quarter_turn(input_of(input_of(root, 1)), x)) return std::nullopt;
  const std::vector<double> frequencies = frequencies_of(*tables[0], *tables[1]);
  if (frequencies.empty()) return std::nullopt;
  const auto build = [=](const Tensors& in) {
    const Tensor tokens = folded_reshape(in[0], {shape[0], shape[1], volume(shape) / (shape[0] * shape[1])});
    return ops::reshape(ops::rotary(tokens, frequencies), shape);
  };
  return Match{{x}, build};
}

}  // namespace soybean
