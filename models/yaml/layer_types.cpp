#include "models/yaml/layer_types.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include <fmt/format.h>

#include "models/yaml/layer_context.h"
#include "models/yaml/window_keys.h"
#include "ops/ops.h"

namespace soybean {
namespace {

/// The bounds of a layer's outputs.
constexpr Bounds kWidth = {1, 1 << 30};
constexpr Bounds kShare = {0, 1};
constexpr Bounds kAboveZero = {1e-30};

/// The shape of one sample of x, which must be an image that the windows fit in.
Shape image_shape(Tensor x, const Windows& windows = {}) {
  Shape shape = x.shape();
  shape.erase(shape.begin());
  if (shape.size() != 3) throw InputError("it takes images [c, h, w], but its input has shape {}", to_string(shape));
  if (windows[0].outputs(shape[1]) < 1 || windows[1].outputs(shape[2]) < 1) {
    throw InputError("its window of [{}, {}] does not fit its input of shape {} with padding [{}, {}]",
                     windows[0].span(), windows[1].span(), to_string(shape), windows[0].padding, windows[1].padding);
  }
  return shape;
}

double kaiming_deviation(const Shape& fan) { return std::sqrt(2 / static_cast<double>(volume(fan))); }

bool starts_by_fan_in(const Fields& fields, const std::string& init) {
  return fields.choice("init", init_names(), init) == "kaiming";
}

Tensor with_bias(Tensor y, bool bias, LayerContext& context) {
  return bias ? add_bias(y, context.parameter("bias", {y.shape()[1]}, 0)) : y;
}

/// A layer of one input and no parameters.
LayerOp simple(std::function<Tensor(Tensor)> function) {
  return [function = std::move(function)](const Tensors& in, LayerContext& /*context*/) { return function(in[0]); };
}

/// A simple layer that takes images.
LayerOp on_images(const std::function<Tensor(Tensor)>& function, const Windows& windows = {}) {
  return simple([=](Tensor x) {
    image_shape(x, windows);
    return function(x);
  });
}

LayerOp joining(Tensor (*function)(Tensor, Tensor)) {
  return [=](const Tensors& in, LayerContext& /*context*/) {
    return std::accumulate(in.begin() + 1, in.end(), in[0], function);
  };
}

/// A layer that drops values with the probability p, in training only.
LayerOp dropping(Tensor (*function)(Tensor, double, std::string_view), double p) {
  return [=](const Tensors& in, LayerContext& context) {
    return context.training() && p > 0 ? function(in[0], p, context.name()) : in[0];
  };
}

LayerOp read_conv(const Fields& fields, const std::string& init) {
  const int64_t out = fields.integer("out", kWidth);
  const Windows windows = read_windows(fields, false);
  const int64_t groups = fields.integer("groups", kWidth, 1);
  if (out % groups != 0) throw fields.refuse("out", fmt::format("a multiple of the {} groups", groups));
  const bool bias = fields.boolean("bias", true);
  return [=, fan_in = starts_by_fan_in(fields, init)](const Tensors& in, LayerContext& context) {
    const Shape image = image_shape(in[0], windows);
    if (image[0] % groups != 0)
      throw InputError("its {} groups do not divide the channels of its input of shape {}", groups, to_string(image));
    const Shape filters = {out, image[0] / groups, windows[0].size, windows[1].size};
    const double deviation = kaiming_deviation({filters[fan_in ? 1 : 0], filters[2], filters[3]});
    return with_bias(conv(in[0], context.weight(filters, deviation), windows, groups), bias, context);
  };
}

LayerOp read_conv_transpose(const Fields& fields, const std::string& /*init*/) {
  const int64_t out = fields.integer("out", kWidth);
  const Windows windows = read_windows(fields, false);
  return [=, bias = fields.boolean("bias", true)](const Tensors& in, LayerContext& context) {
    const Shape filters = {image_shape(in[0])[0], out, windows[0].size, windows[1].size};
    const Tensor weight = context.weight(filters, kaiming_deviation({out, filters[2], filters[3]}));
    return with_bias(ops::conv_transpose(in[0], weight, windows), bias, context);
  };
}

LayerOp read_linear(const Fields& fields, const std::string& init) {
  const int64_t out = fields.integer("out", kWidth);
  const bool bias = fields.boolean("bias", true);
  return [=, fan_in = starts_by_fan_in(fields, init)](const Tensors& in, LayerContext& context) {
    const Shape shape = in[0].shape();
    if (shape.size() != 2) {
      const Shape sample(shape.begin() + 1, shape.end());
      throw InputError("it takes vectors such as [{}], but its input has shape {}; put a flatten layer before it",
                       volume(sample), to_string(sample));
    }
    const Tensor weight = context.weight({out, shape[1]}, fan_in ? kaiming_deviation({shape[1]}) : 0.01);
    return with_bias(linear(in[0], weight), bias, context);
  };
}

LayerOp read_max_pool(const Fields& fields, const std::string& /*init*/) {
  const Windows windows = read_windows(fields, true);
  return on_images([=](Tensor x) { return max_pool(x, windows); }, windows);
}

LayerOp read_avg_pool(const Fields& fields, const std::string& /*init*/) {
  const Windows windows = read_windows(fields, true);
  const bool counts_padding = fields.boolean("count_include_pad", true);
  return on_images([=](Tensor x) { return avg_pool(x, windows, counts_padding); }, windows);
}

LayerOp read_adaptive_pool(const Fields& fields, const std::string& /*init*/) {
  return on_images([size = read_pair(fields, "size")](Tensor x) { return adaptive_avg_pool(x, size); });
}

LayerOp read_batch_norm(const Fields& fields, const std::string& /*init*/) {
  const double eps = fields.real("eps", kAboveZero, 1e-5);
  const double momentum = fields.real("momentum", kShare, 0.1);
  return [=](const Tensors& in, LayerContext& context) {
    const Shape channels = {in[0].shape()[1]};
    const BatchNormTensors tensors{context.weight(channels, 0, 1), context.parameter("bias", channels, 0),
                                   context.statistic("running_mean", channels, 0, momentum),
                                   context.statistic("running_var", channels, 1, momentum)};
    context.counter("num_batches_tracked");
    const bool frozen =
        !context.training() || context.is_frozen(tensors.running_mean) || context.is_frozen(tensors.running_var);
    return frozen ? frozen_batch_norm(in[0], tensors, eps) : batch_norm(in[0], tensors, eps, momentum);
  };
}

/// It normalises the channels of each pixel, or the features of a vector.
LayerOp read_layer_norm(const Fields& fields, const std::string& /*init*/) {
  return [eps = fields.real("eps", kAboveZero, 1e-5)](const Tensors& in, LayerContext& context) {
    const Shape channels = {in[0].shape()[1]};
    const Tensor weight = context.weight(channels, 0, 1);
    const Tensor bias = context.parameter("bias", channels, 0);
    return ops::move_dim(ops::layer_norm(ops::move_dim(in[0], 1, -1), weight, bias, eps), -1, 1);
  };
}

LayerOp read_group_norm(const Fields& fields, const std::string& /*init*/) {
  const int64_t groups = fields.integer("groups", kWidth);
  return [=, eps = fields.real("eps", kAboveZero, 1e-5)](const Tensors& in, LayerContext& context) {
    const Shape channels = {in[0].shape()[1]};
    const Tensor weight = context.weight(channels, 0, 1);
    return ops::group_norm(in[0], groups, weight, context.parameter("bias", channels, 0), eps);
  };
}

LayerOp read_lrn(const Fields& fields, const std::string& /*init*/) {
  const LrnSettings usual;
  const LrnSettings settings{fields.integer("size", {1, kMostSize}), fields.real("alpha", {0}, usual.alpha),
                             fields.real("beta", {0}, usual.beta), fields.real("k", kAboveZero, usual.k)};
  return on_images([=](Tensor x) { return local_response_norm(x, settings); });
}

LayerOp read_dropout(const Fields& fields, const std::string& /*init*/) {
  return dropping(dropout, fields.real("p", kShare, 0.5));
}

LayerOp read_stochastic_depth(const Fields& fields, const std::string& /*init*/) {
  return dropping(ops::stochastic_depth, fields.real("p", kShare));
}

LayerOp read_leaky_relu(const Fields& fields, const std::string& /*init*/) {
  const double slope = fields.real("negative_slope", kShare, kLeakyReluSlope);
  return simple([=](Tensor x) { return leaky_relu(x, slope); });
}

LayerOp read_clip(const Fields& fields, const std::string& /*init*/) {
  const double least = fields.real("min", {}, Bounds().least);
  return simple([=, most = fields.real("max", {}, Bounds().most)](Tensor x) { return clip(x, least, most); });
}

LayerOp read_gelu(const Fields& fields, const std::string& /*init*/) {
  return simple(fields.choice("approximate", {"none", "tanh"}, "none") == "tanh" ? ops::gelu_tanh : ops::gelu);
}

LayerOp read_elu(const Fields& fields, const std::string& /*init*/) {
  return simple([alpha = fields.real("alpha", kAboveZero, 1)](Tensor x) { return ops::elu(x, alpha); });
}

LayerOp read_unflatten(const Fields& fields, const std::string& /*init*/) {
  const Shape shape = fields.integers("shape", kWidth);
  if (shape.size() != 3) throw fields.refuse("shape", "[channels, height, width]");
  return simple([=](Tensor x) { return unflatten(x, {shape[0], shape[1], shape[2]}); });
}

LayerOp read_transpose(const Fields& fields, const std::string& /*init*/) {
  const Shape given = fields.integers("order", {0, 2});
  if (!std::ranges::is_permutation(given, Shape{0, 1, 2})) throw fields.refuse("order", "0, 1 and 2 in some order");
  const std::array order = {static_cast<int>(given[0]), static_cast<int>(given[1]), static_cast<int>(given[2])};
  return on_images([=](Tensor x) { return transpose(x, order); });
}

LayerOp read_pad(const Fields& fields, const std::string& /*init*/) {
  fields.require("padding");
  const Sides sides = read_padding(fields);
  return on_images([=, value = fields.real("value", {}, 0)](Tensor x) { return pad(x, sides, value); });
}

LayerOp read_affine(const Fields& fields, const std::string& /*init*/) {
  const auto numbers = [&](const char* key, double fallback) {
    std::vector<double> values = fields.find(key) != nullptr ? fields.reals(key, {}) : std::vector{fallback};
    if (values.empty()) throw fields.refuse(key, "one number, or one for each channel");
    return values;
  };
  return simple(
      [scale = numbers("scale", 1), shift = numbers("shift", 0)](Tensor x) { return affine(x, scale, shift); });
}

LayerOp read_concat(const Fields& fields, const std::string& /*init*/) {
  const auto dim = static_cast<int>(fields.integer("dim", {1, 3}, 1));
  return [=](const Tensors& in, LayerContext& /*context*/) { return concat(in, dim); };
}

LayerOp read_resize(const Fields& fields, const std::string& /*init*/) {
  const Pair size = read_pair(fields, "size");
  const bool bilinear = fields.choice("mode", {"nearest", "bilinear"}, "nearest") == "bilinear";
  return on_images([=](Tensor x) { return bilinear ? ops::resize_bilinear(x, size) : ops::resize_nearest(x, size); });
}

Tensor bias_layer(const Tensors& in, LayerContext& context) { return with_bias(in[0], true, context); }

Tensor scale_layer(const Tensors& in, LayerContext& context) {
  return multiply(in[0], context.weight({in[0].shape()[1]}, 0, 1));
}

/// It has a slope for each channel.
Tensor prelu_layer(const Tensors& in, LayerContext& context) {
  const Tensor last = ops::move_dim(in[0], 1, -1);
  return ops::move_dim(ops::prelu(last, context.weight({last.shape().back()}, 0, 0.25)), -1, 1);
}

/// The row of a layer that has no settings to read.
LayerType fixed(const char* name, const LayerOp& op, std::vector<std::string> keys = {}, Bounds inputs = {1, 1}) {
  return {name, std::move(keys), [op](const Fields& /*fields*/, const std::string& /*init*/) { return op; }, inputs};
}

/// The row of a layer that is one function of one input.
LayerType function_layer(const char* name, Tensor (*function)(Tensor)) { return fixed(name, simple(function)); }

}  // namespace

const std::vector<LayerType>& layer_types() {
  static const std::vector<LayerType> types = {
      {"conv", {"out", "kernel", "stride", "padding", "dilation", "groups", "bias", "init", "tie"}, read_conv},
      {"linear", {"out", "bias", "init", "tie"}, read_linear},
      {"max_pool", {"kernel", "stride", "padding", "ceil"}, read_max_pool},
      {"avg_pool", {"kernel", "stride", "padding", "ceil", "count_include_pad"}, read_avg_pool},
      {"adaptive_avg_pool", {"size"}, read_adaptive_pool},
      fixed("global_avg_pool", on_images([](Tensor x) {
              return adaptive_avg_pool(x, {1, 1});
            })),
      {"batch_norm", {"eps", "momentum", "tie"}, read_batch_norm},
      {"lrn", {"size", "alpha", "beta", "k"}, read_lrn},
      {"dropout", {"p"}, read_dropout},
      function_layer("relu", relu),
      {"leaky_relu", {"negative_slope"}, read_leaky_relu},
      function_layer("sigmoid", sigmoid),
      function_layer("tanh", tanh),
      {"clip", {"min", "max"}, read_clip},
      function_layer("flatten", flatten),
      {"unflatten", {"shape"}, read_unflatten},
      {"transpose", {"order"}, read_transpose},
      {"pad", {"padding", "value"}, read_pad},
      fixed("bias", bias_layer),
      fixed("scale", scale_layer, {"tie"}),
      {"affine", {"scale", "shift"}, read_affine},
      fixed("add", joining(add), {}, {2}),
      fixed("multiply", joining(multiply), {}, {2, 2}),
      {"concat", {"dim"}, read_concat, {2}},
      {"gelu", {"approximate"}, read_gelu},
      function_layer("silu", ops::silu),
      function_layer("hard_swish", ops::hard_swish),
      {"elu", {"alpha"}, read_elu},
      fixed("prelu", prelu_layer, {"tie"}),
      {"layer_norm", {"eps", "tie"}, read_layer_norm},
      {"group_norm", {"groups", "eps", "tie"}, read_group_norm},
      {"stochastic_depth", {"p"}, read_stochastic_depth},
      {"resize", {"size", "mode"}, read_resize},
      {"conv_transpose", {"out", "kernel", "stride", "padding", "bias", "tie"}, read_conv_transpose},
  };
  return types;
}

const std::vector<std::string>& init_names() {
  static const std::vector<std::string> names = {"default", "kaiming"};
  return names;
}

}  // namespace soybean
