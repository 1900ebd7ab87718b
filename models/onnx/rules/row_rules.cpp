#include <algorithm>

#include "models/onnx/attributes.h"
#include "models/onnx/reading.h"
#include "models/onnx/shapes.h"
#include "ops/ops.h"

namespace soybean {

// Operators that work along some axes: products, reductions, softmax and norms.

namespace {

/// x times a matrix that has no samples. With `is_transposed`, the file has that as [out, in].
Term times_matrix(Reading& r, const Term& x, Term matrix, bool is_transposed) {
  if (matrix.is_transposed) {
    std::swap(matrix.shape[0], matrix.shape[1]);
    matrix.is_transposed = false;
    is_transposed = !is_transposed;
  }
  if (r.context.is_plain && !is_transposed && matrix.constant != nullptr) {
    matrix.constant = &r.constants.swapped(*matrix.constant);
    std::swap(matrix.shape[0], matrix.shape[1]);
    is_transposed = true;
  }
  const Alignment aligned = r.align({x}, {-1});
  const Tensor rows = r.enter(aligned, 0);
  const Tensor weight = r.shaped(matrix, matrix.shape);
  Term y = r.leave(aligned, is_transposed ? linear(rows, weight) : ops::project(rows, weight));
  y.is_learned = true;
  y.is_integer = false;
  return y;
}

/// Both have at least two dimensions, whose last two the file may want swapped.
Term product_of_terms(Reading& r, const Term& a, const Term& b, std::array<bool, 2> swapped = {}) {
  if (!swapped[0] && !b.varies && b.shape.size() == 2) return times_matrix(r, a, b, swapped[1]);
  const Alignment aligned = r.align({a, b}, {-1, -2});
  Tensors sides = {r.enter(aligned, 0), r.enter(aligned, 1)};
  for (size_t i = 0; i < 2; ++i) sides[i] = swapped[i] ? ops::move_dim(sides[i], -1, -2) : sides[i];
  return r.leave(aligned, ops::matmul(sides[0], sides[1]));
}

Term read_matmul(Reading& r) {
  Term a = r.parameter(0);
  Term b = r.input(1).shape.size() == 2 ? r.weight(1, 1) : r.parameter(1);
  if (a.shape.empty() || b.shape.empty()) throw InputError("a scalar");
  const bool lone_row = a.shape.size() == 1;
  const bool lone_column = b.shape.size() == 1;
  if (lone_row) a = r.reshaped(a, {1, a.shape[0]});
  if (lone_column) b = r.reshaped(b, {b.shape[0], 1});
  const Term y = product_of_terms(r, a, b);
  Shape shape = y.shape;
  if (lone_row) shape.erase(shape.end() - 2);
  if (lone_column) shape.pop_back();
  return r.reshaped(y, shape);
}

Term read_gemm(Reading& r) {
  const std::array swapped = {r.node().integer("transA", 0) != 0, r.node().integer("transB", 0) != 0};
  if (r.input(0).shape.size() != 2 || r.input(1).shape.size() != 2) throw InputError("inputs that are not matrices");
  std::vector<Term> terms = {product_of_terms(r, r.parameter(0), r.weight(1, swapped[1] ? 0 : 1), swapped)};
  if (r.node().has_input(2) && r.context.is_plain && volume(r.input(2).shape) == r.input(1).shape[swapped[1] ? 0 : 1]) {
    const Term bias = r.weight(2, std::max(static_cast<int>(r.input(2).shape.size()) - 1, 0));
    const Alignment aligned = r.align(terms);
    return r.leave(aligned, add_bias(r.enter(aligned, 0), r.as_vector(bias)));
  }
  // In a plain file, one number for all outputs is fixed: MXNet gives a layer without a bias such a zero.
  if (r.node().has_input(2)) terms.push_back(r.context.is_plain ? r.input(2) : r.parameter(2));
  const Alignment aligned = r.align(terms);
  const auto scaled = [&](Tensor x, const char* key) {
    const float factor = r.node().get<float>(key).value_or(1);
    return factor == 1 ? x : scale(x, factor);
  };
  const Tensor y = scaled(r.enter(aligned, 0), "alpha");
  return r.leave(aligned, terms.size() == 1 ? y : ops::plus(y, scaled(r.enter_broadcast(aligned, 1), "beta")));
}

OnnxRule reduction_rule(Tensor (*op)(Tensor, const std::vector<int>&)) {
  return rule_of("axes keepdims noop_with_empty_axes", [op](Reading& r) {
    Term x = r.input(0);
    Shape given = r.integers("axes", 1);
    if (x.is_integer && (r.node().op == "ReduceMean" || r.node().op == "ReduceL2")) throw InputError("whole numbers");
    const bool takes_all = given.empty() && r.node().integer("noop_with_empty_axes", 0) == 0;
    for (int64_t dim = 0; takes_all && dim < std::ssize(x.shape); ++dim) given.push_back(dim);
    std::vector<int> axes;
    for (const int64_t axis : given) axes.push_back(Reading::axis_of(x, axis));
    if (axes.empty() && r.node().op == "ReduceL2") throw InputError("no axes");
    if (axes.empty()) return x;
    const Alignment aligned = r.align({x}, axes);
    const Term y = r.leave(aligned, op(r.enter(aligned, 0), axes));
    return r.node().integer("keepdims", 1) != 0 ? y : r.reshaped(y, squeezed(y.shape, given));
  });
}

/// The floor gives a vector of zeros a gradient of 0, as PyTorch does.
Tensor euclidean_length(Tensor x, const std::vector<int>& dims) {
  return ops::sqrt(clip(ops::sum(ops::times(x, x), dims), 1e-37, INFINITY));
}

/// Applies an op along the last dimension, which is all of the first input's from `axis` on.
Term on_merged_rows(Reading& r, int64_t axis, const std::function<Tensor(Tensor)>& op) {
  const Term x = r.input(0);
  Shape shape(x.shape.begin(), x.shape.end() + Reading::axis_of(x, axis));
  shape.push_back(volume(x.shape) / volume(shape));
  const Alignment aligned = r.align({r.reshaped(x, shape)}, {-1});
  return r.reshaped(r.leave(aligned, op(r.enter(aligned, 0))), x.shape);
}

Term read_softmax(Reading& r) {
  const auto op = r.node().op == "Softmax" ? ops::softmax : ops::log_softmax;
  if (r.context.opset < 13) return on_merged_rows(r, r.node().integer("axis", 1), [&](Tensor x) { return op(x, -1); });
  const int axis = Reading::axis_of(r.input(0), r.node().integer("axis", -1));
  const Alignment aligned = r.align({r.input(0)}, {axis});
  Term y = r.leave(aligned, op(r.enter(aligned, 0), axis));
  y.is_of_softmax = r.node().op == "Softmax";
  return y;
}

Term read_row_norm(Reading& r) {
  Term y = on_merged_rows(r, r.node().integer("axis", -1), [&](Tensor x) {
    const auto vector = [&](size_t i) {
      if (!r.node().has_input(i)) return Tensor();
      if (r.input(i).varies) throw InputError("a scale or a bias that is not fixed");
      return r.as_vector(r.parameter(i));
    };
    const Tensor weight = vector(1);
    const double eps = real_attribute(r.node(), "epsilon", 1e-5F);
    return r.node().op == "RMSNormalization" ? ops::rms_norm(x, weight, eps)
                                             : ops::layer_norm(x, weight, vector(2), eps);
  });
  y.is_learned = true;
  return y;
}

}  // namespace

OnnxRules row_rules() {
  return {
      {"MatMul", rule_of("", read_matmul)},
      {"Gemm", rule_of("alpha beta transA transB", read_gemm)},
      {"ReduceSum", reduction_rule(ops::sum)},
      {"ReduceMean", reduction_rule(ops::mean)},
      {"ReduceL2", reduction_rule(euclidean_length)},
      {"ReduceMax", reduction_rule(ops::largest)},
      {"ReduceMin", reduction_rule([](Tensor x, const std::vector<int>& dims) {
         return scale(ops::largest(scale(x, -1), dims), -1);
       })},
      {"Softmax", rule_of("axis", read_softmax)},
      {"LogSoftmax", rule_of("axis", read_softmax)},
      {"LayerNormalization", rule_of("axis epsilon stash_type", read_row_norm)},
      {"RMSNormalization", rule_of("axis epsilon stash_type", read_row_norm)},
  };
}

}  // namespace soybean
