#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/ops.h"
#include "tests/ops/formulas.h"
#include "tests/ops/op_cases.h"
#include "tests/support/catch.h"
#include "tests/support/samples.h"

namespace soybean {

namespace {

HostTensor positive_noise(const Shape& shape, uint64_t seed) {
  HostTensor tensor = gaussian(shape, seed);
  for (float& value : tensor.values) value = 0.5F + std::abs(value);
  return tensor;
}

OpCase pair_case(const std::string& name, Tensor (*op)(Tensor, Tensor), double (*value)(double, double), const Shape& a,
                 const Shape& b, size_t differentiable = 2) {
  return {name + " " + to_string(a) + to_string(b),
          {positive_noise(a, 1), positive_noise(b, 2)},
          [=](const Tensors& in) { return op(in[0], in[1]); },
          [=](Given in) {
            return tabulate(ops::broadcast_shape(a, b),
                            [&](const Shape& at) { return value(element_at(in[0], at), element_at(in[1], at)); });
          },
          differentiable};
}

OpCase function_case(const std::string& name, const std::function<Tensor(Tensor)>& op, double (*value)(double),
                     bool is_positive = false) {
  HostTensor x = is_positive ? positive_noise({3, 8}, 3) : gaussian({3, 8}, 3);
  for (float& element : x.values) element *= 2.5F;
  return {
      name, {x}, [=](const Tensors& in) { return op(in[0]); }, [=](Given in) { return reference::map(in[0], value); }};
}

/// y has at each place the element of x at `source(place)`.
OpCase moving_case(const std::string& name, const Shape& x, const Shape& y, const std::function<Tensor(Tensor)>& op,
                   const std::function<Shape(Shape)>& source) {
  return {name + " " + to_string(x),
          {gaussian(x, 4)},
          [=](const Tensors& in) { return op(in[0]); },
          [=](Given in) { return tabulate(y, [&](const Shape& at) { return element_at(in[0], source(at)); }); }};
}

OpCase reshape_case(const Shape& x, const Shape& y) {
  const auto expected = [=](Given in) {
    Array same = in[0];
    same.shape = y;
    return same;
  };
  return {"reshape " + to_string(x) + to_string(y),
          {gaussian(x, 5)},
          [=](const Tensors& in) { return ops::reshape(in[0], y); },
          expected};
}

/// Each element of y is `value` of the line of x through it along `dim`, and of its place there.
OpCase line_case(const std::string& name, const Shape& x, size_t dim, int64_t size,
                 const std::function<Tensor(Tensor)>& op,
                 const std::function<double(const std::vector<double>&, int64_t)>& value) {
  Shape y = x;
  y[dim] = size;
  return {name + " " + to_string(x),
          {gaussian(x, 6)},
          [=](const Tensors& in) { return op(in[0]); },
          [=](Given in) {
            return tabulate(y, [&](const Shape& at) { return value(line_through(in[0], at, dim), at[dim]); });
          }};
}

double normalised(const std::vector<double>& line, double x, bool centres) {
  const auto count = static_cast<double>(line.size());
  const double mean = centres ? total_of(line, [](double value) { return value; }) / count : 0;
  return (x - mean) /
         std::sqrt(total_of(line, [=](double value) { return (value - mean) * (value - mean); }) / count + 0.01);
}

OpCase row_norm_case(const Shape& x, bool centres, size_t parameters) {
  std::vector<HostTensor> inputs = {gaussian(x, 7), gaussian({x.back()}, 8), gaussian({x.back()}, 9)};
  inputs.resize(1 + parameters);
  const auto build = [=](Tensors in) {
    in.resize(3);
    return centres ? ops::layer_norm(in[0], in[1], in[2], 0.01) : ops::rms_norm(in[0], in[1], 0.01);
  };
  const auto expected = [=](Given in) {
    return tabulate(x, [&](const Shape& at) {
      return normalised(line_through(in[0], at, x.size() - 1), element_at(in[0], at), centres) *
                 (parameters > 0 ? element_at(in[1], at) : 1) +
             (parameters > 1 ? element_at(in[2], at) : 0);
    });
  };
  return {"norm " + to_string(x), inputs, build, expected};
}

Array group_norm_of(Given in) {
  const int64_t group = 2 * in[0].shape[2] * in[0].shape[3];
  return tabulate(in[0].shape, [&](const Shape& at) {
    const auto first = in[0].values.begin() + (at[0] * 3 + at[1] / 2) * group;
    return normalised({first, first + group}, element_at(in[0], at), true) * in[1].values[at[1]] + in[2].values[at[1]];
  });
}

/// y has at each place the sum of `term(place, c)` over `depth` values of c.
std::function<Array(Given)> sums_of(const Shape& y, int64_t depth,
                                    const std::function<double(Given, Shape, int64_t)>& term) {
  return [=](Given in) {
    return tabulate(y, [&](const Shape& at) {
      double sum = 0;
      for (int64_t c = 0; c < depth; ++c) sum += term(in, at, c);
      return sum;
    });
  };
}

Array losses_of(const Array& scores, const Array& labels, size_t dim) {
  return tabulate(labels.shape, [&](Shape at) {
    const auto label = static_cast<int64_t>(element_at(labels, at));
    at.insert(at.begin() + static_cast<int>(dim), 0);
    const std::vector<double> line = line_through(scores, at, dim);
    return label < 0 ? 0 : log_total_exp(line) - line[label];
  });
}

Array turned(Given in) {
  return tabulate(in[0].shape, [&](const Shape& at) {
    const double angle = static_cast<double>(at[1]) * (at[2] % 2 == 0 ? 1 : 0.3);
    const int64_t side = at[2] % 4 < 2 ? -1 : 1;
    return element_at(in[0], at) * std::cos(angle) +
           static_cast<double>(side) * element_at(in[0], {at[0], at[1], at[2] - 2 * side}) * std::sin(angle);
  });
}

double between(const std::vector<double>& line, double place) {
  const double held = std::clamp(place, 0.0, static_cast<double>(line.size() - 1));
  const double below = line[static_cast<size_t>(held)];
  return below + (held - std::floor(held)) * (line[static_cast<size_t>(std::ceil(held))] - below);
}

std::vector<OpCase> elementwise_cases() {
  using X = Tensor;
  return {
      pair_case("plus", ops::plus, [](double a, double b) { return a + b; }, {3, 2, 4}, {4}),
      pair_case("plus", ops::plus, [](double a, double b) { return a + b; }, {2, 1, 4}, {3, 1}),
      pair_case("minus", ops::minus, [](double a, double b) { return a - b; }, {2, 4, 2, 2}, {4, 1, 1}),
      pair_case("times", ops::times, [](double a, double b) { return a * b; }, {1, 8}, {3, 2, 8}),
      pair_case("times", ops::times, [](double a, double b) { return a * b; }, {}, {5}),
      pair_case("divide", ops::divide, [](double a, double b) { return a / b; }, {3, 4}, {3, 1}),
      pair_case("power", ops::power, [](double a, double b) { return std::pow(a, b); }, {3, 4}, {4}),
      pair_case("minimum", ops::minimum, [](double a, double b) { return std::min(a, b); }, {3, 4}, {3, 4}),
      pair_case("maximum", ops::maximum, [](double a, double b) { return std::max(a, b); }, {3, 1}, {4}),
      pair_case(
          "less", ops::less, [](double a, double b) { return a < b ? 1.0 : 0.0; }, {3, 4}, {4}, 0),
      {"where",
       {gaussian({3, 4}, 1), gaussian({4}, 2), holding({3, 1}, {1, 0, 1})},
       [](const Tensors& in) { return ops::where(in[2], in[0], in[1]); },
       [](Given in) {
         return tabulate({3, 4}, [&](const Shape& at) { return element_at(in[at[0] == 1 ? 1 : 0], at); });
       },
       2},
      {"prelu",
       {gaussian({3, 4}, 1), gaussian({4}, 2)},
       [](const Tensors& in) { return ops::prelu(in[0], in[1]); },
       [](Given in) {
         return reference::combine(in[0], in[1], [](double x, double slope) { return x > 0 ? x : slope * x; });
       }},
      {"stochastic_depth",
       {gaussian({7, 2, 2}, 1)},
       [](const Tensors& in) { return ops::stochastic_depth(in[0], 0.5, "key"); },
       [](Given in) {
         const Array kept =
             reference::dropout(tabulate({7, 1, 1}, [](const Shape&) { return 1; }), 0.5, "key", kCaseState);
         return tabulate({7, 2, 2}, [&](const Shape& at) { return element_at(in[0], at) * element_at(kept, at); });
       }},
      {"dropout of rows",
       {gaussian({2, 3, 12}, 1), holding({2, 3}, {8, 0, 3, 3, 1, 6})},
       [](const Tensors& in) { return ops::dropout_of_rows(in[0], in[1], 0.25, "key"); },
       [](Given in) {
         const Array kept =
             reference::dropout(tabulate({9, 12}, [](const Shape&) { return 1; }), 0.25, "key", kCaseState);
         return tabulate({2, 3, 12}, [&](const Shape& at) {
           return element_at(in[0], at) * element_at(kept, {std::llround(element_at(in[1], {at[0], at[1]})), at[2]});
         });
       },
       1,
       1},
      function_case("gelu", ops::gelu, [](double x) { return x * std::erfc(-x / std::sqrt(2)) / 2; }),
      function_case("gelu_tanh", ops::gelu_tanh,
                    [](double x) { return x * (1 + std::tanh(0.7978845608 * (x + 0.044715 * x * x * x))) / 2; }),
      function_case("silu", ops::silu, [](double x) { return x / (1 + std::exp(-x)); }),
      function_case("hard_swish", ops::hard_swish, [](double x) { return x * std::clamp(x + 3, 0.0, 6.0) / 6; }),
      function_case(
          "elu", [](X x) { return ops::elu(x, 0.7); }, [](double x) { return x > 0 ? x : 0.7 * std::expm1(x); }),
      function_case("exp", ops::exp, [](double x) { return std::exp(x); }),
      function_case(
          "log", ops::log, [](double x) { return std::log(x); }, true),
      function_case(
          "sqrt", ops::sqrt, [](double x) { return std::sqrt(x); }, true),
      function_case("expm1", ops::expm1, [](double x) { return std::expm1(x); }),
      function_case(
          "log1p", ops::log1p, [](double x) { return std::log1p(x); }, true),
      function_case("softplus", ops::softplus, [](double x) { return std::log1p(std::exp(x)); }),
      function_case("erf", ops::erf, [](double x) { return std::erf(x); }),
      function_case("sin", ops::sin, [](double x) { return std::sin(x); }),
      function_case("cos", ops::cos, [](double x) { return std::cos(x); }),
      function_case("abs", ops::abs, [](double x) { return std::abs(x); }),
  };
}

std::vector<OpCase> moving_cases() {
  using X = Tensor;
  using At = const Shape&;
  return {
      reshape_case({4, 6}, {6, 4}),
      reshape_case({2, 3, 2, 2}, {2, 3, 4}),
      reshape_case({3, 4, 1, 2}, {1, 3, 2, 4}),
      moving_case(
          "expand", {3, 1}, {2, 3, 4},
          [](X x) {
            return ops::expand(x, {2, 3, 4});
          },
          [](At at) { return at; }),
      moving_case(
          "permute", {2, 3, 4}, {4, 2, 3},
          [](X x) {
            return ops::permute(x, {2, 0, 1});
          },
          [](At at) {
            return Shape{at[1], at[2], at[0]};
          }),
      moving_case(
          "permute", {18, 2, 17}, {17, 2, 18},
          [](X x) {
            return ops::permute(x, {2, 1, 0});
          },
          [](At at) {
            return Shape{at[2], at[1], at[0]};
          }),
      moving_case(
          "permute", {2, 3, 2, 2}, {2, 2, 2, 3}, [](X x) { return ops::move_dim(x, 1, -1); },
          [](At at) {
            return Shape{at[0], at[3], at[1], at[2]};
          }),
      moving_case(
          "slice", {2, 7, 2, 1}, {2, 4, 2, 1}, [](X x) { return ops::slice(x, 1, 2, 4); },
          [](At at) {
            return Shape{at[0], at[1] + 2, at[2], 0};
          }),
      moving_case(
          "slice backwards", {2, 8, 4}, {2, 3, 4}, [](X x) { return ops::slice(x, 1, 6, 3, -2); },
          [](At at) {
            return Shape{at[0], 6 - 2 * at[1], at[2]};
          }),
      moving_case(
          "split", {3, 6}, {3, 3},
          [](X x) {
            return ops::split(x, 1, {2, 3, 1})[1];
          },
          [](At at) {
            return Shape{at[0], at[1] + 2};
          }),
      moving_case(
          "unbind", {2, 3, 4}, {2, 4}, [](X x) { return ops::unbind(x, 1)[2]; },
          [](At at) {
            return Shape{at[0], 2, at[1]};
          }),
      {"gather",
       {gaussian({2, 5, 3}, 1), holding({4}, {4, 0, -1, 2})},
       [](const Tensors& in) { return ops::gather(in[0], in[1], 1); },
       [](Given in) {
         return tabulate({2, 4, 3}, [&](At at) { return element_at(in[0], {at[0], Shape{4, 0, 4, 2}[at[1]], at[2]}); });
       },
       1,
       1},
      {"embedding",
       {gaussian({7, 8}, 1), holding({2, 3}, {6, 0, 3, 3, 4, 6})},
       [](const Tensors& in) { return ops::embedding(in[1], in[0]); },
       [](Given in) {
         return tabulate({2, 3, 8}, [&](At at) {
           return element_at(in[0], {std::llround(element_at(in[1], {at[0], at[1]})), at[2]});
         });
       },
       1,
       1},
      {"rotary",
       {gaussian({2, 7, 12}, 1)},
       [](const Tensors& in) {
         return ops::rotary(in[0], {1, 0.3});
       },
       turned},
      {"rotary by tables",
       {gaussian({2, 7, 12}, 1), gaussian({2, 7, 4}, 2), gaussian({2, 7, 4}, 3)},
       [](const Tensors& in) { return ops::rotary_by_tables(in[0], in[1], in[2]); },
       [](Given in) {
         return tabulate({2, 7, 12}, [&](const Shape& at) {
           const Shape turn = {at[0], at[1], at[2] % 4};
           const double other = element_at(in[0], {at[0], at[1], at[2] + (turn[2] < 2 ? 2 : -2)});
           return element_at(in[0], at) * element_at(in[1], turn) +
                  (turn[2] < 2 ? -other : other) * element_at(in[2], turn);
         });
       },
       1},
  };
}

std::vector<OpCase> line_cases() {
  using X = Tensor;
  using Line = const std::vector<double>&;
  const auto sum = [](Line line, int64_t /*i*/) { return std::accumulate(line.begin(), line.end(), 0.0); };
  return {
      line_case(
          "sum", {3, 40}, 1, 1, [](X x) { return ops::sum(x, {-1}); }, sum),
      line_case(
          "sum", {2, 3, 4}, 1, 1, [](X x) { return ops::sum(x, {1}); }, sum),
      {"mean",
       {gaussian({2, 3, 4, 2}, 1)},
       [](const Tensors& in) {
         return ops::mean(in[0], {0, 3});
       },
       sums_of({1, 3, 4, 1}, 4,
               [](Given in, const Shape& at, int64_t c) {
                 return element_at(in[0], {c / 2, at[1], at[2], c % 2}) / 4;
               })},
      line_case(
          "largest", {3, 5, 2}, 1, 1, [](X x) { return ops::largest(x, {1}); },
          [](Line line, int64_t /*i*/) { return std::ranges::max(line); }),
      {"argmax",
       {holding({3, 4}, {0, 2, 2, 1, -5, -7, -6, -9, 1, 2, 3, 4})},
       [](const Tensors& in) { return ops::reshape(ops::argmax(in[0]), {3}); },
       [](Given) { return tabulate({3}, [](const Shape& at) {
                     return std::array{1, 0, 3}[at[0]];
                   }); },
       0},
      line_case(
          "softmax", {2, 36}, 1, 36, [](X x) { return ops::softmax(x); },
          [](Line line, int64_t i) { return std::exp(line[i] - log_total_exp(line)); }),
      line_case(
          "log_softmax", {2, 5, 3}, 1, 5, [](X x) { return ops::log_softmax(x, 1); },
          [](Line line, int64_t i) { return line[i] - log_total_exp(line); }),
      line_case(
          "bilinear", {2, 4, 3, 2}, 2, 7,
          [](X x) {
            return ops::resize_bilinear(x, {7, 2});
          },
          [](Line line, int64_t i) { return between(line, (static_cast<double>(i) + 0.5) * 3 / 7 - 0.5); }),
      line_case(
          "bilinear with corners", {1, 2, 2, 8}, 3, 3,
          [](X x) {
            return ops::resize_bilinear(x, {2, 3}, true);
          },
          [](Line line, int64_t i) { return between(line, 3.5 * static_cast<double>(i)); }),
      line_case(
          "nearest", {2, 2, 3, 1}, 2, 9,
          [](X x) {
            return ops::resize_nearest(x, {9, 1});
          },
          [](Line line, int64_t i) { return line[i / 3]; }),
      row_norm_case({2, 3, 8}, true, 2),
      row_norm_case({2, 35}, true, 0),
      row_norm_case({3, 5}, false, 1),
      {"group_norm",
       {gaussian({2, 6, 2, 2}, 1), gaussian({6}, 2), gaussian({6}, 3)},
       [](const Tensors& in) { return ops::group_norm(in[0], 3, in[1], in[2], 0.01); },
       group_norm_of},
  };
}

std::vector<OpCase> product_cases() {
  using At = const Shape&;
  const HostTensor labels = holding({2, 3}, {0, 6, -100, 3, -100, 4});
  const auto scores = sums_of({2, 3, 7}, 4, [](Given in, At at, int64_t c) {
    return element_at(in[0], {at[0], at[1], c}) * element_at(in[1], {at[2], c});
  });
  const std::vector tokens_and_weight = {gaussian({2, 3, 4}, 1), gaussian({7, 4}, 2)};
  return {
      {"linear on tokens", tokens_and_weight, [](const Tensors& in) { return linear(in[0], in[1]); }, scores},
      {"project in parts",
       {gaussian({2, 3, 4}, 1), gaussian({4, 3, 2}, 2)},
       [](const Tensors& in) { return ops::project(in[0], in[1]); },
       sums_of({2, 3, 3, 2}, 4,
               [](Given in, At at, int64_t c) {
                 return element_at(in[0], {at[0], at[1], c}) * element_at(in[1], {c, at[2], at[3]});
               })},
      {"linear in parts",
       {gaussian({3, 4}, 1), gaussian({3, 2, 4}, 2)},
       [](const Tensors& in) { return ops::linear_in_parts(in[0], in[1]); },
       sums_of({3, 3, 2}, 4,
               [](Given in, At at, int64_t c) {
                 return element_at(in[0], {at[0], c}) * element_at(in[1], {at[1], at[2], c});
               })},
      {"matmul",
       {gaussian({2, 3, 2, 4}, 1), gaussian({3, 4, 5}, 2)},
       [](const Tensors& in) { return ops::matmul(in[0], in[1]); },
       sums_of({2, 3, 2, 5}, 4,
               [](Given in, At at, int64_t c) {
                 return element_at(in[0], {at[0], at[1], at[2], c}) * element_at(in[1], {at[1], c, at[3]});
               })},
      {"conv_transpose",
       {gaussian({2, 3, 3, 2}, 1), gaussian({3, 2, 3, 2}, 2)},
       [](const Tensors& in) {
         return ops::conv_transpose(in[0], in[1], {Window{3, 2, 1}, Window{2, 2}}, 1, {1, 0});
       },
       [](Given in) {
         return reference::conv_gradients(Array(Shape{2, 2, 6, 4}), in[1], in[0], {Window{3, 2, 1}, Window{2, 2}},
                                          1)[0];
       }},
      {"head_losses",
       {tokens_and_weight[0], tokens_and_weight[1], labels},
       [](const Tensors& in) { return ops::head_losses(in[0], in[1], in[2]); },
       [=](Given in) { return losses_of(scores(in), in[2], 2); },
       2,
       1},
      {"label_losses",
       {gaussian({2, 7, 3}, 1), labels},
       [](const Tensors& in) { return ops::label_losses(in[0], in[1], 1); },
       [](Given in) { return losses_of(in[0], in[1], 1); },
       1,
       1},
  };
}

TEST_CASE("each general op and its gradient match the reference under every split, and in bfloat16", "[ops]") {
  for (const auto make : {elementwise_cases, moving_cases, line_cases, product_cases}) {
    for (const OpCase& op : make()) {
      CAPTURE(op.name);
      check_case(op);
      check_case(op, ElementType::BFloat16);
    }
  }
}

}  // namespace
}  // namespace soybean
