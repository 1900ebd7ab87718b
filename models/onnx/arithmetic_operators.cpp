#include <algorithm>

#include "engine/core/text.h"
#include "models/onnx/operators.h"

namespace soybean {
namespace {

/// x seen so that the one long dimension of `other`, which is broadcast against it, is the layer's channels.
OnnxActivation along_channels(Translation& t, const OnnxActivation& x, Shape other) {
  const InputError unfit("samples of shape {} against {}, which is not one value for each channel", to_string(x.shape),
                         to_string(other));
  if (other.size() == x.shape.size() + 1 && other.front() == 1) other.erase(other.begin());
  if (other.size() > x.shape.size()) throw InputError(unfit);
  if (volume(other) == 1) return x;
  other.insert(other.begin(), x.shape.size() - other.size(), 1);
  const int64_t dim = std::ranges::max_element(other) - other.begin();
  if (other[dim] != volume(other) || other[dim] != x.shape[dim]) throw InputError(unfit);
  if (x.order[dim] == 0) return x;
  if (dim > 0) throw InputError(unfit);
  return t.as_stored(x);
}

// A vector that is added or multiplied is a bias or a scale, and trains. A single number does not, nor what normalises
// the input.
OnnxActivation with_constant(Translation& t, const std::string& op, const OnnxActivation& given,
                             const NamedConstant& constant) {
  const OnnxTensor& values = *constant.tensor;
  const OnnxActivation x = along_channels(t, given, values.shape);
  const bool adds = op == "Add" || op == "Sub";
  OnnxTensor operand{values.shape};
  for (int64_t i = 0; i < values.size(); ++i) {
    operand.reals.push_back(static_cast<float>(op == "Sub"   ? -values.at(i)
                                               : op == "Div" ? 1 / values.at(i)
                                                             : values.at(i)));
  }
  const bool is_parameter = constant.is_initializer && x.is_learned && (op == "Add" || op == "Mul");
  if (values.size() != 1) {
    return t.add_alike(
        adds ? bias_layer() : scale_layer(), {x},
        {{adds ? "bias" : "weight", {std::make_shared<OnnxTensor>(operand), constant.name, is_parameter}}});
  }
  const std::vector<double> number = {as_typed(operand.reals[0])};
  return t.add_alike(adds ? affine_layer({}, number) : affine_layer(number, {}), {x});
}

OnnxActivation with_activation(Translation& t, const LayerOp& op, OnnxActivation a, OnnxActivation b) {
  if (a.shape == b.shape) {
    const bool alike = a.order == b.order && t.stored_shape(a) == t.stored_shape(b);
    return alike ? t.add_alike(op, {a, b}) : t.add(op, {t.as_stored(a), t.as_stored(b)});
  }
  if (volume(a.shape) < volume(b.shape)) std::swap(a, b);
  if (op.type != "multiply" || a.shape.size() != 3 || b.shape.size() != 3) {
    throw InputError("samples of shapes {} and {}", to_string(a.shape), to_string(b.shape));
  }
  // As in squeeze-and-excite.
  return t.add_alike(op, {along_channels(t, a, b.shape), t.as_image(t.reshape(b, {volume(b.shape), 1, 1}))});
}

OnnxActivation product_of_activations(Translation& t) {
  OnnxActivation a = t.activation(0, true);
  OnnxActivation b = t.activation(1, true);
  if (!a.expanded.empty()) std::swap(a, b);
  if (!b.expanded.empty() && (b.expanded != a.shape || !a.expanded.empty()))
    throw InputError("a factor from an Expand, and another that lacks its shape");
  b.expanded.clear();
  return with_activation(t, multiply_layer(), a, b);
}

OnnxActivation negated(Translation& t, const OnnxActivation& x) { return t.add_alike(affine_layer({-1}, {}), {x}); }

OnnxActivation translate_arithmetic(Translation& t) {
  const OnnxNode& node = t.node();
  const std::string op = node.op == "Sum" ? "Add" : node.op;
  if (node.op != "Sum" && node.inputs.size() != 2) throw InputError("{}", plural(std::ssize(node.inputs), "input"));
  if (op == "Mul" && !t.is_constant(0) && !t.is_constant(1)) return product_of_activations(t);
  size_t first = 0;
  while (t.is_constant(first)) ++first;
  OnnxActivation y = t.activation(first);
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    if (i == first) continue;
    if (op == "Div" && (i == 0 || !t.is_constant(i))) throw InputError("a divisor that is not constant");
    if (!t.is_constant(i)) {
      y = with_activation(t, add_layer(), y, op == "Sub" ? negated(t, t.activation(i)) : t.activation(i));
    } else if (op == "Sub" && i == 0) {
      y = with_constant(t, "Add", negated(t, y), t.constant(i));
    } else {
      y = with_constant(t, op, y, t.constant(i));
    }
  }
  return y;
}

}  // namespace

OperatorRules arithmetic_operators() {
  OperatorRules rules = {{"Neg", {"", [](Translation& t) { return negated(t, t.activation(0)); }}}};
  for (const char* op : {"Add", "Sub", "Mul", "Div", "Sum"}) rules[op] = {"", translate_arithmetic};
  return rules;
}

}  // namespace soybean
