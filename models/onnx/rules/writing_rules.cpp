#include <algorithm>
#include <cmath>

#include "engine/core/error.h"
#include "models/onnx/writing.h"
#include "ops/pool/adaptive_pool_body.h"
#include "ops/resize/resize.h"

namespace soybean {
namespace {

using Attributes = Writing::Attributes;

WritingRule same_as(const char* op) {
  return [op](Writing& w) { return w.node(op, w.input_names()); };
}

std::string with_number(Writing& w, const char* op, const std::string& x, double number) {
  return w.node(op, {x, w.number(number)});
}

/// Applies an operator to x and to a vector that runs along its second dimension.
std::string with_channels(Writing& w, const char* op, const std::string& x, const std::string& vector) {
  Shape axes;
  while (axes.size() + 2 < w.output().shape().size()) axes.push_back(std::ssize(axes) + 1);
  return w.node(op, {x, axes.empty() ? vector : w.node("Unsqueeze", {vector, w.integers(axes)})});
}

std::string write_bias(Writing& w) {
  OnnxNode* product = w.sole_writer_of(w.input());
  const bool is_along_channels = !w.form().dims.empty() || w.output().shape().size() == 2;
  if (product != nullptr && product->inputs.size() == 2 && (product->op.starts_with("Conv") || product->op == "Gemm") &&
      is_along_channels && w.parameter_of(w.input(1)) != nullptr && !w.parameter_of(w.input(1))->is_constant) {
    product->inputs.push_back(w.input_name(1));
    return product->outputs.front();
  }
  return is_along_channels ? with_channels(w, "Add", w.input_name(), w.input_name(1)) : w.node("Add", w.input_names());
}

std::string write_silu(Writing& w) { return w.node("Mul", {w.input_name(), w.node("Sigmoid", {w.input_name()})}); }

std::string write_multiply(Writing& w) {
  const Writing::Names factors = w.input_names();
  // A value times its own sigmoid has one input.
  if (factors.size() == 1) return write_silu(w);
  const bool is_per_channel = !w.form().dims.empty() && w.input(1).shape().size() == 1;
  return is_per_channel ? with_channels(w, "Mul", factors[0], factors[1]) : w.node("Mul", factors);
}

std::string write_affine(Writing& w) {
  const int64_t channels = w.form().settings.size() == 2 ? 1 : w.output().shape()[1];
  std::string y = w.input_name();
  for (const size_t part : {0, 1}) {
    OnnxTensor numbers{{channels}};
    for (int64_t c = 0; c < channels; ++c) numbers.reals.push_back(w.setting(2 * c + part));
    if (std::ranges::count(numbers.reals, part == 0 ? 1.0F : 0.0F) < channels)
      y = with_channels(w, part == 0 ? "Mul" : "Add", y, w.constant(std::move(numbers)));
  }
  return y;
}

std::string write_clip(Writing& w) {
  const auto bound = [&](size_t i) { return std::isinf(w.setting(i)) ? "" : w.number(w.setting(i)); };
  return w.node("Clip", {w.input_name(), bound(0), bound(1)});
}

/// `odd` is the error function of x, or what stands for it.
std::string gelu_from(Writing& w, const std::string& odd) {
  return w.node("Mul", {w.input_name(), with_number(w, "Mul", with_number(w, "Add", odd, 1), 0.5)});
}

std::string write_gelu_tanh(Writing& w) {
  const std::string x = w.input_name();
  const std::string cubic = w.node("Add", {x, with_number(w, "Mul", with_number(w, "Pow", x, 3), 0.044715)});
  return gelu_from(w, w.node("Tanh", {with_number(w, "Mul", cubic, 0.79788456)}));
}

/// For an activation whose `alpha` is minus its value at x.
WritingRule with_alpha_at(const char* op, double x) {
  return [=](Writing& w) {
    return w.node(op, w.input_names(), {{"alpha", static_cast<float>(-w.form().value(x, 0))}});
  };
}

Attributes window_attributes(const Windows& windows, const Shape& pads) {
  const auto& [h, w] = windows;
  return {{"kernel_shape", Shape{h.size, w.size}}, {"strides", Shape{h.stride, w.stride}}, {"pads", pads}};
}

std::string write_conv(Writing& w, bool is_transposed) {
  const Windows& windows = w.form().windows;
  const auto& [rows, columns] = windows;
  Attributes attributes =
      window_attributes(windows, {rows.padding, columns.padding, rows.padding_after(), columns.padding_after()});
  attributes.insert(
      {{"dilations", Shape{rows.dilation, columns.dilation}}, {"group", static_cast<int64_t>(w.form().settings[0])}});
  if (!is_transposed) return w.node("Conv", w.input_names(), attributes);
  Shape extra;
  for (const size_t i : {0, 1}) {
    const int64_t reached = windows[i].start(w.input().shape()[i + 2] - 1) + windows[i].span();
    extra.push_back(w.output().shape()[i + 2] + windows[i].padding_after() - reached);
  }
  attributes["output_padding"] = extra;
  return w.node("ConvTranspose", w.input_names(), attributes);
}

std::string write_linear(Writing& w) {
  if (w.input(1).shape().size() != 2) throw InputError(" in parts");
  const bool outputs_first = w.form().dims[0] == 1;
  if (w.input().shape().size() == 2)
    return w.node("Gemm", w.input_names(), {{"transB", static_cast<int64_t>(outputs_first)}});
  return w.node("MatMul", {w.input_name(), outputs_first ? w.node("Transpose", {w.input_name(1)}) : w.input_name(1)});
}

// Opset 17's ceil_mode keeps a last window that PyTorch drops, so the padding that the windows reach is written out.
std::string write_pool(Writing& w, bool averages) {
  const Windows& windows = w.form().windows;
  Shape own(4);
  Shape beyond(4);
  for (size_t i = 0; i < 2; ++i) {
    const Window& window = windows[i];
    const int64_t extent = w.input().shape()[i + 2];
    const int64_t reached = std::max<int64_t>(window.start(window.outputs(extent) - 1) + window.size - extent, 0);
    own[i] = window.padding;
    own[i + 2] = window.ceil ? std::min(window.padding_after(), reached) : window.padding_after();
    beyond[i + 2] = std::max<int64_t>(reached - own[i + 2], 0);
  }
  const bool counts_padding = averages && w.setting(0) != 0;
  if (counts_padding && beyond != Shape(4)) {
    const std::string padded =
        w.node("Pad", {w.input_name(), w.integers({0, 0, own[0], own[1], 0, 0, own[2], own[3]})});
    return w.node("AveragePool", {padded}, window_attributes(windows, beyond));
  }
  Attributes attributes = window_attributes(windows, {own[0], own[1], own[2] + beyond[2], own[3] + beyond[3]});
  if (counts_padding) attributes["count_include_pad"] = int64_t{1};
  return w.node(averages ? "AveragePool" : "MaxPool", w.input_names(), attributes);
}

/// ONNX has no such pool. Uneven bins are means by a matrix on each side.
std::string write_adaptive_pool(Writing& w) {
  const Shape from = w.input().shape();
  const Shape to = w.output().shape();
  if (to[2] * to[3] == 1) return w.node("GlobalAveragePool", w.input_names());
  if (from[2] % to[2] == 0 && from[3] % to[3] == 0) {
    const Shape kernel = {from[2] / to[2], from[3] / to[3]};
    return w.node("AveragePool", w.input_names(), {{"kernel_shape", kernel}, {"strides", kernel}});
  }
  const auto means = [&](const AdaptiveAxis& axis) {
    OnnxTensor matrix{{axis.outputs, axis.inputs}, false, std::vector<float>(axis.outputs * axis.inputs)};
    for (int64_t p = 0; p < axis.outputs; ++p) {
      std::fill_n(&matrix.reals[p * axis.inputs + axis.begin(p)], axis.end(p) - axis.begin(p),
                  1 / static_cast<float>(axis.end(p) - axis.begin(p)));
    }
    return w.constant(std::move(matrix));
  };
  const std::string rows = w.node("MatMul", {means({from[2], to[2]}), w.input_name()});
  return w.node("MatMul", {rows, w.node("Transpose", {means({from[3], to[3]})})});
}

std::string write_batch_norm(Writing& w) {
  const Parameter* mean = w.parameter_of(w.input(3));
  Attributes attributes = {{"epsilon", w.setting(0)}};
  // ONNX's momentum is the share of the old value, and PyTorch's that of the new.
  if (mean != nullptr) attributes["momentum"] = static_cast<float>(1 - mean->momentum);
  return w.node("BatchNormalization", w.input_names(), attributes);
}

std::string write_lrn(Writing& w) {
  const auto [size, alpha, beta, k] = std::array{w.setting(0), w.setting(1), w.setting(2), w.setting(3)};
  // ONNX Runtime refuses an alpha or beta of zero, where the layer only scales.
  if (alpha == 0 || beta == 0) return with_number(w, "Mul", w.input_name(), std::pow(k, -beta));
  return w.node("LRN", w.input_names(),
                {{"size", static_cast<int64_t>(size)}, {"alpha", alpha}, {"beta", beta}, {"bias", k}});
}

std::string filled(Writing& w, int64_t length, float value) {
  return w.constant({{length}, false, std::vector(length, value)});
}

/// The op's second input is the moments, and any weight and bias follow.
std::string write_layer_norm(Writing& w) {
  const size_t inputs = w.output().graph().producer(w.output().id()).inputs.size();
  const std::string weight = inputs > 2 ? w.input_name(2) : filled(w, w.output().shape().back(), 1);
  return w.node("LayerNormalization", {w.input_name(), weight, inputs > 3 ? w.input_name(3) : ""},
                {{"epsilon", w.setting(0)}});
}

/// The op itself only normalises rows of [n, groups, elements].
std::string write_group_norm(Writing& w) {
  const int64_t groups = w.output().shape()[1];
  return w.node("InstanceNormalization", {w.input_name(), filled(w, groups, 1), filled(w, groups, 0)},
                {{"epsilon", w.setting(0)}});
}

std::string write_resize(Writing& w) {
  using Mode = ops::Resampling::Mode;
  Shape sizes = w.output().shape();
  const int dim = w.form().dims[0];
  const double scale = static_cast<double>(w.input().shape()[dim]) / static_cast<double>(sizes[dim]);
  const auto mode = static_cast<Mode>(w.setting(2));
  const bool is_linear = mode == Mode::Linear;
  if (dim < 2 || (!is_linear && mode != Mode::Floor) || std::abs(w.setting(0) - scale) > 1e-6 * scale ||
      std::abs(w.setting(1) - (is_linear ? (scale - 1) / 2 : 0)) > 1e-6 * (1 + scale))
    throw InputError(" that is neither PyTorch's nearest nor its bilinear");
  sizes.erase(sizes.begin());
  const std::string batch = w.node("Shape", w.input_names(), {{"end", int64_t{1}}});
  return w.node("Resize",
                {w.input_name(), "", "", w.node("Concat", {batch, w.integers(sizes)}, {{"axis", int64_t{0}}})},
                {{"mode", std::string(is_linear ? "linear" : "nearest")},
                 {"nearest_mode", std::string("floor")},
                 {"coordinate_transformation_mode", std::string(is_linear ? "half_pixel" : "asymmetric")}});
}

std::string write_reshape(Writing& w) {
  Shape shape = w.output().shape();
  if (w.varies(w.output())) shape.front() = -1;
  return w.node("Reshape", {w.input_name(), w.integers(shape)});
}

std::string write_permute(Writing& w) {
  return w.node("Transpose", w.input_names(), {{"perm", Shape(w.form().dims.begin(), w.form().dims.end())}});
}

std::string write_expand(Writing& w) {
  if (!w.varies(w.input())) throw InputError(" of a parameter");
  Shape shape = w.output().shape();
  shape.front() = 1;
  return w.node("Expand", {w.input_name(), w.integers(shape)});
}

std::string write_pad(Writing& w) {
  const Shape from = w.input().shape();
  Shape pads(2 * from.size());
  for (size_t dim = 0; dim < from.size(); ++dim) {
    pads[dim] = std::llround(w.form().settings[dim]);
    pads[from.size() + dim] = w.output().shape()[dim] - from[dim] - pads[dim];
  }
  return w.node("Pad", {w.input_name(), w.integers(pads), w.number(w.form().settings.back())});
}

WritingRule reduction_as(const std::string& op) {
  return [op](Writing& w) {
    const Shape axes(w.form().dims.begin(), w.form().dims.end());
    return op == "ReduceSum" ? w.node(op, {w.input_name(), w.integers(axes)})
                             : w.node(op, w.input_names(), {{"axes", axes}});
  };
}

}  // namespace

const std::map<std::string, WritingRule>& writing_rules() {
  const auto nothing = [](Writing& w) { return w.input_name(); };
  static const std::map<std::string, WritingRule> rules = {
      {"pass", nothing},
      {"relu", same_as("Relu")},
      {"sigmoid", same_as("Sigmoid")},
      {"tanh", same_as("Tanh")},
      {"exp", same_as("Exp")},
      {"log", same_as("Log")},
      {"sqrt", same_as("Sqrt")},
      {"erf", same_as("Erf")},
      {"abs", same_as("Abs")},
      {"add", same_as("Add")},
      {"subtract", same_as("Sub")},
      {"divide", same_as("Div")},
      {"power", same_as("Pow")},
      {"minimum", same_as("Min")},
      {"maximum", same_as("Max")},
      {"flatten", same_as("Flatten")},
      {"multiply", write_multiply},
      {"bias", write_bias},
      {"affine", write_affine},
      {"scale", [](Writing& w) { return with_number(w, "Mul", w.input_name(), w.form().value(1, 0)); }},
      {"clip", write_clip},
      {"leaky_relu", with_alpha_at("LeakyRelu", -1)},
      {"elu", with_alpha_at("Elu", -INFINITY)},
      {"silu", write_silu},
      {"gelu",
       [](Writing& w) { return gelu_from(w, w.node("Erf", {with_number(w, "Mul", w.input_name(), 0.70710678)})); }},
      {"gelu_tanh", write_gelu_tanh},
      {"softmax", [](Writing& w) { return w.node("Softmax", {w.input_name()}); }},
      {"log_softmax", [](Writing& w) { return w.node("LogSoftmax", {w.input_name()}); }},
      {"conv", [](Writing& w) { return write_conv(w, false); }},
      {"conv_transpose", [](Writing& w) { return write_conv(w, true); }},
      {"linear", write_linear},
      {"max_pool", [](Writing& w) { return write_pool(w, false); }},
      {"avg_pool", [](Writing& w) { return write_pool(w, true); }},
      {"adaptive_avg_pool", write_adaptive_pool},
      {"batch_norm", write_batch_norm},
      {"lrn", write_lrn},
      {"layer_norm", write_layer_norm},
      {"group_norm", write_group_norm},
      {"resize", write_resize},
      {"reshape", write_reshape},
      {"unflatten", write_reshape},
      {"permute", write_permute},
      {"transpose", write_permute},
      {"expand", write_expand},
      {"concat",
       [](Writing& w) {
         return w.node("Concat", w.input_names(), {{"axis", int64_t{w.form().dims[0]}}});
       }},
      {"pad", write_pad},
      {"sum", reduction_as("ReduceSum")},
      {"mean", reduction_as("ReduceMean")},
      {"largest", reduction_as("ReduceMax")},
  };
  return rules;
}

}  // namespace soybean
