#include <algorithm>
#include <cmath>

#include "engine/core/text.h"
#include "models/layers.h"
#include "models/onnx/elementwise.h"
#include "models/onnx/fold.h"
#include "models/onnx/operators.h"
#include "models/onnx/shapes.h"
#include "models/onnx/windows.h"

namespace soybean {
namespace {

Translation::Roles weight_and_bias(const Translation& t, const NamedConstant& weight) {
  Translation::Roles roles = {{"weight", weight}};
  if (t.node().has_input(2)) roles.emplace_back("bias", t.constant(2));
  return roles;
}

OnnxActivation translate_conv(Translation& t) {
  const Shape& filters = t.constant(1).tensor->shape;
  if (filters.size() != 4) throw InputError("filters of shape {}, which are not two-dimensional", to_string(filters));
  const OnnxActivation x = t.as_image(t.activation(0));
  const Windows windows = windows_of(t.node(), x.shape, pair_of(t.node(), "kernel_shape", {filters[2], filters[3]}));
  return t.add(conv_layer(filters[0], windows, t.node().integer("group", 1), t.node().has_input(2)), {x},
               weight_and_bias(t, t.constant(1)));
}

OnnxActivation translate_linear(Translation& t) {
  NamedConstant weight = t.constant(1);
  if (weight.tensor->shape.size() != 2 || weight.tensor->size() == 0 || t.activation(0).shape.size() != 1) {
    throw InputError("samples of shape {} and a weight of {}", to_string(t.activation(0).shape),
                     to_string(weight.tensor->shape));
  }
  if (t.node().integer("transB", 0) == 0)
    weight.tensor = std::make_shared<OnnxTensor>(transposed(*weight.tensor, {1, 0}));
  const OnnxActivation x = t.as_vector(t.activation(0));
  const int64_t out = weight.tensor->shape[0];
  // MXNet gives a layer without a bias one zero for all its outputs.
  if (t.node().has_input(2) && t.constant(2).tensor->size() == 1 && out > 1) {
    const double shift = t.constant(2).tensor->at(0);
    const OnnxActivation y = t.add(linear_layer(out, false), {x}, {{"weight", weight}});
    return shift == 0 ? y : t.add(affine_layer({}, {shift}), {y});
  }
  return t.add(linear_layer(out, t.node().has_input(2)), {x}, weight_and_bias(t, weight));
}

OnnxActivation translate_pool(Translation& t) {
  const OnnxNode& node = t.node();
  OnnxActivation x = t.as_image(t.activation(0));
  const Windows windows = windows_of(node, x.shape, pair_of(node, "kernel_shape", {}));
  if (node.op == "MaxPool") return t.add(max_pool_layer(windows), {x});
  // This is what an adaptive pool becomes where its input has the right size already.
  if (windows == make_windows({1, 1}, {1, 1})) return x;
  return t.add(avg_pool_layer(windows, node.integer("count_include_pad", 0) != 0), {x});
}

OnnxActivation translate_global_max_pool(Translation& t) {
  const OnnxActivation x = t.as_image(t.activation(0));
  return t.add(max_pool_layer(Pair{x.shape[1], x.shape[2]}), {x});
}

OnnxActivation translate_batch_norm(Translation& t) {
  // ONNX's momentum is the share of the old value, and PyTorch's that of the new.
  return t.add(
      batch_norm_layer(real_attribute(t.node(), "epsilon", 1e-5F), 1 - real_attribute(t.node(), "momentum", 0.9F)),
      {t.as_stored(t.activation(0))},
      {{"weight", t.constant(1)},
       {"bias", t.constant(2)},
       {"running_mean", t.constant(3)},
       {"running_var", t.constant(4)}});
}

OnnxActivation translate_lrn(Translation& t) {
  return t.add(lrn_layer(lrn_settings_of(t.node())), {t.as_image(t.activation(0))});
}

OnnxActivation translate_clip(Translation& t) {
  return t.add_alike(clip_layer(t.number("min", 1).value_or(-INFINITY), t.number("max", 2).value_or(INFINITY)),
                     {t.activation(0)});
}

OnnxActivation hard_sigmoid(Translation& t, double slope, double middle) {
  return t.add_alike(clip_layer(0, 1), {t.add_alike(affine_layer({slope}, {middle}), {t.activation(0)})});
}

OnnxActivation translate_softmax(Translation& t) {
  OnnxActivation x = t.activation(0);
  // Before opset 13, it took all dimensions from its axis on as one.
  const bool flattens = t.file().opset < 13;
  const int64_t axis = plain_axis(t.node().integer("axis", flattens ? 1 : -1), std::ssize(x.shape) + 1);
  if (axis == 0 || x.is_final || (x.shape[axis - 1] != volume(x.shape) && !(flattens && axis == 1))) {
    throw InputError("axis={}, which is not that of a last layer's classes", axis);
  }
  x.is_final = true;
  t.model().last_softmax = t.node().op;
  return x;
}

}  // namespace

OperatorRules layer_operators() {
  OperatorRules rules = {
      {"Conv", {kConvAttributes, translate_conv}},
      {"Gemm", {"alpha=1 beta=1 transA=0 transB", translate_linear}},
      {"MatMul", {"", translate_linear}},
      {"MaxPool", {kMaxPoolAttributes, translate_pool}},
      {"AveragePool", {kAveragePoolAttributes, translate_pool}},
      {"GlobalAveragePool",
       {"", [](Translation& t) { return t.add(global_pool_layer(), {t.as_image(t.activation(0))}); }}},
      {"GlobalMaxPool", {"", translate_global_max_pool}},
      {"BatchNormalization", {"epsilon momentum spatial=1 training_mode", translate_batch_norm}},
      {"LRN", {"alpha beta bias size", translate_lrn}},
      // A run's masks come from its own seed.
      {"Dropout",
       {"ratio seed",
        [](Translation& t) {
          return t.add_alike(dropout_layer(as_typed(t.number("ratio", 1).value_or(0.5))), {t.activation(0)});
        }}},
      {"LeakyRelu",
       {"alpha",
        [](Translation& t) {
          return t.add_alike(leaky_relu_layer(real_attribute(t.node(), "alpha", 0.01F)), {t.activation(0)});
        }}},
      {"Clip", {"min max", translate_clip}},
      {"HardSigmoid",
       {"alpha beta",
        [](Translation& t) {
          return hard_sigmoid(t, t.node().get<float>("alpha").value_or(0.2F),
                              t.node().get<float>("beta").value_or(0.5F));
        }}},
      {"HardSwish",
       {"",
        [](Translation& t) {
          return t.add_alike(multiply_layer(), {t.activation(0), hard_sigmoid(t, 1.0 / 6, 0.5)});
        }}},
      {"Softmax", {"axis", translate_softmax}},
      {"LogSoftmax", {"axis", translate_softmax}},
  };
  for (const ElementwiseOperator& row : kElementwiseOperators) {
    rules[row.onnx] = {
        "", [row](Translation& t) { return t.add_alike(plain_layer(row.type, row.function), {t.activation(0)}); }};
  }
  return rules;
}

}  // namespace soybean
