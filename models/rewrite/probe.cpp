#include "models/rewrite/probe.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <set>

#include "ops/kernels/form.h"

namespace soybean {

namespace {

/// The most ops on a path through a formula.
constexpr int kDeepestFormula = 12;
/// The most ops in all of it.
constexpr int kLargestFormula = 4 * kDeepestFormula;

bool is_formula(const Form& form) { return form.value || (form.kind == Form::Kind::Sum && form.dims.size() == 1); }

size_t input_count(Tensor y) { return y.graph().producer(y.id()).inputs.size(); }

/// Whether it is a constant, or a formula of nothing else.
bool is_number(Tensor y, int depth) {
  if (uniform_value(y)) return true;
  return depth < kDeepestFormula && is_formula(form_of(y)) && is_number(input_of(y, input_count(y) - 1), depth + 1) &&
         (input_count(y) == 1 || is_number(input_of(y), depth + 1));
}

class Prober {
 public:
  Prober(Tensor x, const std::vector<double>& values)
      : shape_(x.shape()), count_(values.size()), known_{{x.id(), values}} {}

  /// Empty where there is no such formula.
  const std::vector<double>& values_of(Tensor y, int depth) {
    if (!known_.contains(y.id())) known_[y.id()] = work_out(y, depth);
    return known_[y.id()];
  }

  int dim = -1;

 private:
  std::vector<double> work_out(Tensor y, int depth) {
    if (const std::optional<double> number = uniform_value(y))
      return std::vector(count_, *number);  // NOLINT(modernize-return-braced-init-list): that would be a list of two
    const Form form = form_of(y);
    if (depth == kDeepestFormula || !is_formula(form)) return {};
    std::vector<double> a = values_of(input_of(y), depth + 1);
    const std::vector<double>& b = values_of(input_of(y, input_count(y) - 1), depth + 1);
    if (a.empty() || b.empty()) return {};
    if (form.value) {
      std::ranges::transform(a, b, a.begin(), form.value);
      return a;
    }
    if (input_of(y).shape() != shape_ || (dim >= 0 && dim != form.dims[0])) return {};
    dim = form.dims[0];
    std::ranges::fill(a, std::accumulate(a.begin(), a.end(), 0.0) / static_cast<double>(count_) *
                             static_cast<double>(shape_[dim]) * form.number);
    return a;
  }

  Shape shape_;
  size_t count_;
  std::map<int, std::vector<double>> known_;
};

}  // namespace

std::optional<Probe> probe(Tensor root, Tensor x, const std::vector<double>& values) {
  Prober prober(x, values);
  Probe found{prober.values_of(root, 0)};
  found.dim = prober.dim;
  return found.values.empty() ? std::nullopt : std::optional(found);
}

Tensors formula_sources(Tensor root) {
  Tensors sources;
  // Tensors come after those that they are computed from, so every path passes through one that is left alone here.
  std::set<int> reached = {root.id()};
  for (int count = 0; !reached.empty() && count < kLargestFormula; ++count) {
    const Tensor y(root.graph(), reached.extract(std::prev(reached.end())).value());
    if (reached.empty() && count > 0 && y.shape() == root.shape()) sources.push_back(y);
    if (!is_formula(form_of(y))) break;
    for (size_t i = 0; i < input_count(y); ++i) {
      if (!is_number(input_of(y, i), 0)) reached.insert(input_of(y, i).id());
    }
  }
  // The earliest takes the most ops away.
  std::ranges::reverse(sources);
  return sources;
}

std::optional<double> uniform_value(Tensor x) {
  const TensorInfo& info = x.graph().tensor(x.id());
  return info.kind == TensorKind::Constant ? std::optional<double>(info.value) : std::nullopt;
}

bool are_close(const std::vector<double>& found, const std::vector<double>& expected) {
  return std::ranges::equal(found, expected,
                            [](double a, double b) { return std::abs(a - b) <= 2e-5 * std::max(1.0, std::abs(b)); });
}

}  // namespace soybean
