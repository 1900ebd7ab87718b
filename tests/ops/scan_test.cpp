#include <cmath>

#include "engine/graph/graph.h"
#include "ops/ops.h"
#include "tests/ops/formulas.h"
#include "tests/ops/op_cases.h"
#include "tests/support/catch.h"
#include "tests/support/samples.h"

namespace soybean {
namespace {

constexpr int64_t kScanHeads = 2;
constexpr int64_t kScanKeys = 3;
constexpr int64_t kScanValues = 2;

HostTensor noise_through(const Shape& shape, uint64_t seed, float (*function)(float)) {
  HostTensor tensor = gaussian(shape, seed);
  for (float& value : tensor.values) value = function(value);
  return tensor;
}

/// Position by position, for one column of one head's state.
void scan_column(Given in, bool has_beta, bool has_segments, int64_t sample, int64_t column, Array& o) {
  const int64_t head = column / kScanValues;
  const int64_t length = o.shape[1];
  std::array<double, kScanKeys> state{};
  for (int64_t t = 0; t < length; ++t) {
    const int64_t token = sample * length + t;
    const int64_t lane = token * kScanHeads + head;
    const int64_t place = token * kScanHeads * kScanValues + column;
    const double* k = &in[1].values[lane * kScanKeys];
    if (has_segments && t > 0 && in.back().values[token] != in.back().values[token - 1]) state = {};
    for (double& element : state) element *= std::exp(in[3].values[lane]);
    double u = in[2].values[place];
    if (has_beta) u = in[4].values[lane] * (u - std::inner_product(state.begin(), state.end(), k, 0.0));
    for (int64_t i = 0; i < kScanKeys; ++i) state[i] += k[i] * u;
    o.values[place] = std::inner_product(state.begin(), state.end(), &in[0].values[lane * kScanKeys], 0.0);
  }
}

/// A segment starts at each of `starts`, which count through all samples.
OpCase scan_case(const std::string& name, int64_t samples, int64_t length, bool has_beta,
                 const std::vector<int64_t>& starts = {}) {
  const Shape keys = {samples, length, kScanHeads * kScanKeys};
  const Shape heads = {samples, length, kScanHeads};
  const Shape values = {samples, length, kScanHeads * kScanValues};
  std::vector inputs = {gaussian(keys, 1), noise_through(keys, 2, [](float x) { return std::tanh(x) / 2; }),
                        gaussian(values, 3), noise_through(heads, 4, [](float x) { return -0.05F * x * x; })};
  if (has_beta) inputs.push_back(noise_through(heads, 5, [](float x) { return 1 / (1 + std::exp(x)); }));
  const size_t floats = inputs.size();
  const bool has_segments = !starts.empty();
  if (has_segments) inputs.emplace_back(Shape{samples, length});
  for (const int64_t start : starts) {
    std::vector<float>& numbers = inputs.back().values;
    std::for_each(numbers.begin() + start, numbers.end(), [](float& number) { ++number; });
  }
  const auto build = [=](const Tensors& in) {
    return ops::scan(in[0], in[1], in[2], in[3], has_beta ? in[4] : Tensor(), has_segments ? in.back() : Tensor())[0];
  };
  const auto expected = [=](Given in) {
    Array o(values);
    for (int64_t i = 0; i < samples * values[2]; ++i)
      scan_column(in, has_beta, has_segments, i / values[2], i % values[2], o);
    return o;
  };
  return {name, inputs, build, expected, floats, inputs.size() - floats};
}

OpCase recurrence_case(const Shape& shape, int dim, bool has_factors) {
  const auto expected = [=](Given in) {
    return tabulate(shape, [&](const Shape& at) {
      const std::vector<double> terms = line_through(in[0], at, dim);
      const std::vector<double> factors = line_through(in.back(), at, dim);
      double y = 0;
      for (int64_t t = 0; t <= at[dim]; ++t) y = (has_factors ? factors[t] : 1) * y + terms[t];
      return y;
    });
  };
  return {"recurrence " + to_string(shape),
          has_factors ? std::vector{gaussian(shape, 1), gaussian(shape, 2)} : std::vector{gaussian(shape, 1)},
          [=](const Tensors& in) { return ops::recurrence(in[0], dim, has_factors ? in[1] : Tensor()); }, expected};
}

TEST_CASE("scans and their gradients match a recurrence, position by position, under every split", "[ops]") {
  for (const OpCase& op : {
           scan_case("the delta rule in one chunk", 2, 5, true),
           scan_case("the delta rule in three", 1, 131, true),
           scan_case("the delta rule on documents", 2, 70, true, {3, 4, 66, 134}),
           scan_case("a plain scan on documents", 1, 130, false, {20, 129}),
           recurrence_case({2, 5, 3}, 1, true),
           recurrence_case({2, 3, 2, 4}, 3, true),
           recurrence_case({6, 3}, 0, false),
       }) {
    CAPTURE(op.name);
    check_case(op);
  }
}

}  // namespace
}  // namespace soybean
