#include <algorithm>
#include <cmath>

#include "engine/core/text.h"
#include "models/layers.h"
#include "models/onnx/fold.h"
#include "models/onnx/operators.h"
#include "models/onnx/shapes.h"

namespace soybean {
namespace {

using Roles = std::vector<std::pair<std::string, NamedConstant>>;

Shape pair_of(const OnnxNode& node, const std::string& key, const Shape& fallback) {
  Shape pair = node.integers(key, fallback);
  if (pair.size() != 2 ||
      std::ranges::any_of(pair, [](int64_t value) { return value < 1 || static_cast<double>(value) > kMostSize; })) {
    throw InputError("{}={}", key, to_string(pair));
  }
  return pair;
}

std::string window_keys(const OnnxNode& node, const OnnxActivation& image, const Shape& kernel) {
  const Shape strides = pair_of(node, "strides", {1, 1});
  const Shape dilations = pair_of(node, "dilations", {1, 1});
  Shape pads = node.integers("pads", {0, 0, 0, 0});
  const std::string automatic = node.get<std::string>("auto_pad").value_or("NOTSET");
  if (pads.size() != 4) throw InputError("pads={}", to_string(pads));
  for (size_t i = 0; i < 2 && automatic != "NOTSET" && automatic != "VALID"; ++i) {
    if (automatic != "SAME_UPPER" && automatic != "SAME_LOWER") throw InputError("auto_pad={}", automatic);
    const int64_t extent = image.shape[i + 1];
    const int64_t total = std::max<int64_t>(
        (divide_up(extent, strides[i]) - 1) * strides[i] + (kernel[i] - 1) * dilations[i] + 1 - extent, 0);
    pads[i] = automatic == "SAME_UPPER" ? total / 2 : total - total / 2;
    pads[i + 2] = total - pads[i];
  }
  return fmt::format("kernel: {}, stride: {}, padding: {}", to_string(kernel), to_string(strides), to_string(pads));
}

Roles weight_and_bias(const Translation& t, const NamedConstant& weight) {
  Roles roles = {{"weight", weight}};
  if (t.node().has_input(2)) roles.emplace_back("bias", t.constant(2));
  return roles;
}

OnnxActivation translate_conv(Translation& t) {
  const Shape& filters = t.constant(1).tensor->shape;
  if (filters.size() != 4) throw InputError("filters of shape {}, which are not two-dimensional", to_string(filters));
  const OnnxActivation x = t.as_image(t.activation(0));
  const std::string keys = fmt::format(
      "out: {}, {}, dilation: {}, groups: {}, bias: {}", filters[0],
      window_keys(t.node(), x, pair_of(t.node(), "kernel_shape", {filters[2], filters[3]})),
      to_string(pair_of(t.node(), "dilations", {1, 1})), t.node().integer("group", 1), t.node().has_input(2));
  return t.add("conv", {x}, keys, weight_and_bias(t, t.constant(1)));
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
    const OnnxActivation y = t.add("linear", {x}, fmt::format("out: {}, bias: false", out), {{"weight", weight}});
    return shift == 0 ? y : t.add("affine", {y}, fmt::format("shift: {}", shift));
  }
  return t.add("linear", {x}, fmt::format("out: {}, bias: {}", out, t.node().has_input(2)), weight_and_bias(t, weight));
}

OnnxActivation translate_pool(Translation& t) {
  const OnnxNode& node = t.node();
  OnnxActivation x = t.as_image(t.activation(0));
  const std::string keys = fmt::format("{}, ceil: {}", window_keys(node, x, pair_of(node, "kernel_shape", {})),
                                       node.integer("ceil_mode", 0) != 0);
  if (node.op == "MaxPool") return t.add("max_pool", {x}, keys);
  // This is what an adaptive pool becomes where its input has the right size already.
  if (keys == "kernel: [1, 1], stride: [1, 1], padding: [0, 0, 0, 0], ceil: false") return x;
  return t.add("avg_pool", {x},
               fmt::format("{}, count_include_pad: {}", keys, node.integer("count_include_pad", 0) != 0));
}

OnnxActivation translate_global_max_pool(Translation& t) {
  const OnnxActivation x = t.as_image(t.activation(0));
  return t.add("max_pool", {x}, fmt::format("kernel: [{}, {}]", x.shape[1], x.shape[2]));
}

OnnxActivation translate_batch_norm(Translation& t) {
  // ONNX's momentum is the share of the old value, and PyTorch's that of the new.
  const std::string keys =
      fmt::format("eps: {}, momentum: {:.9g}", as_typed(t.node().get<float>("epsilon").value_or(1e-5F)),
                  1 - as_typed(t.node().get<float>("momentum").value_or(0.9F)));
  return t.add("batch_norm", {t.as_stored(t.activation(0))}, keys,
               {{"weight", t.constant(1)},
                {"bias", t.constant(2)},
                {"running_mean", t.constant(3)},
                {"running_var", t.constant(4)}});
}

OnnxActivation translate_lrn(Translation& t) {
  const auto real = [&](const char* key, float fallback) {
    return as_typed(t.node().get<float>(key).value_or(fallback));
  };
  return t.add("lrn", {t.as_image(t.activation(0))},
               fmt::format("size: {}, alpha: {}, beta: {}, k: {}", t.node().integer("size", 0), real("alpha", 1e-4F),
                           real("beta", 0.75F), real("bias", 1)));
}

OnnxActivation translate_clip(Translation& t) {
  std::vector<std::string> keys;
  for (const auto& [key, input, none] : {std::tuple("min", 1, -INFINITY), std::tuple("max", 2, INFINITY)}) {
    if (const double bound = t.number(key, input).value_or(none); bound != none)
      keys.push_back(fmt::format("{}: {}", key, bound));
  }
  return t.add_alike("clip", {t.activation(0)}, join(keys, ", "));
}

OnnxActivation hard_sigmoid(Translation& t, double slope, double middle) {
  return t.add_alike("clip",
                     {t.add_alike("affine", {t.activation(0)}, fmt::format("scale: {}, shift: {}", slope, middle))},
                     "min: 0, max: 1");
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
  return x;
}

OperatorRule same_layer(const char* type) {
  return {"", [=](Translation& t) { return t.add_alike(type, {t.activation(0)}); }};
}

}  // namespace

OperatorRules layer_operators() {
  return {
      {"Conv", {"auto_pad dilations group kernel_shape pads strides", translate_conv}},
      {"Gemm", {"alpha=1 beta=1 transA=0 transB", translate_linear}},
      {"MatMul", {"", translate_linear}},
      {"MaxPool", {"auto_pad ceil_mode dilations=1 kernel_shape pads storage_order strides", translate_pool}},
      {"AveragePool", {"auto_pad ceil_mode count_include_pad dilations=1 kernel_shape pads strides", translate_pool}},
      {"GlobalAveragePool",
       {"", [](Translation& t) { return t.add("global_avg_pool", {t.as_image(t.activation(0))}); }}},
      {"GlobalMaxPool", {"", translate_global_max_pool}},
      {"BatchNormalization", {"epsilon momentum spatial=1 training_mode", translate_batch_norm}},
      {"LRN", {"alpha beta bias size", translate_lrn}},
      // A run's masks come from its own seed.
      {"Dropout",
       {"ratio seed",
        [](Translation& t) {
          return t.add_alike("dropout", {t.activation(0)},
                             fmt::format("p: {}", as_typed(t.number("ratio", 1).value_or(0.5))));
        }}},
      {"Relu", same_layer("relu")},
      {"LeakyRelu",
       {"alpha",
        [](Translation& t) {
          return t.add_alike("leaky_relu", {t.activation(0)},
                             fmt::format("negative_slope: {}", as_typed(t.node().get<float>("alpha").value_or(0.01F))));
        }}},
      {"Sigmoid", same_layer("sigmoid")},
      {"Tanh", same_layer("tanh")},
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
          return t.add_alike("multiply", {t.activation(0), hard_sigmoid(t, 1.0 / 6, 0.5)});
        }}},
      {"Softmax", {"axis", translate_softmax}},
      {"LogSoftmax", {"axis", translate_softmax}},
  };
}

}  // namespace soybean
