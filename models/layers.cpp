#include "models/layers.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "models/layer_context.h"

namespace soybean {
namespace {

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

Tensor with_bias(Tensor y, bool bias, LayerContext& context) {
  return bias ? add_bias(y, context.parameter("bias", {y.shape()[1]}, 0)) : y;
}

/// Checks the values of one key, and records them.
void set_numbers(LayerOp& op, const char* key, const std::vector<double>& values, Bounds bounds = {}) {
  const auto fits = [&](double value) { return std::isfinite(value) && value >= bounds.least && value <= bounds.most; };
  if (!std::ranges::all_of(values, fits)) throw InputError("{}={}", key, fmt::join(values, ","));
  if (!values.empty()) op.numbers[key] = values;
}

void set_integers(LayerOp& op, const char* key, const Shape& values, Bounds bounds) {
  set_numbers(op, key, {values.begin(), values.end()}, bounds);
}

void set_windows(LayerOp& op, const Windows& windows) {
  const auto& [h, w] = op.windows = windows;
  set_integers(op, "kernel", {h.size, w.size}, {1, kMostSize});
  set_integers(op, "stride", {h.stride, w.stride}, {1, kMostSize});
  set_integers(op, "padding", {h.padding, w.padding, h.padding_after(), w.padding_after()}, {0, kMostSize});
}

/// A layer of one input and no parameters.
template <typename Function>
LayerOp simple(const std::string& type, Function function) {
  return {type,
          [function = std::move(function)](const Tensors& in, LayerContext& /*context*/) { return function(in[0]); }};
}

/// The same for one that takes images.
template <typename Function>
LayerOp on_images(const std::string& type, Function function, const Windows& windows = {}) {
  return simple(type, [=](Tensor x) {
    image_shape(x, windows);
    return function(x);
  });
}

template <typename Function>
LayerOp pooling(const std::string& type, Function function, const Windows& windows) {
  LayerOp op = on_images(type, function, windows);
  set_windows(op, windows);
  op.flags["ceil"] = windows[0].ceil;
  return op;
}

LayerOp joining(const std::string& type, Tensor (*function)(Tensor, Tensor)) {
  return {type, [=](const Tensors& in, LayerContext& /*context*/) {
            return std::accumulate(in.begin() + 1, in.end(), in[0], function);
          }};
}

}  // namespace

Windows make_windows(Pair kernel, Pair stride, Sides padding, Pair dilation, bool ceil) {
  // Only so that the differences below cannot overflow; the layers hold it to its bounds.
  for (int64_t& side : padding) side = std::clamp<int64_t>(side, -kMaxElements, kMaxElements);
  return {Window{kernel[0], stride[0], padding[0], dilation[0], ceil, padding[2] - padding[0]},
          Window{kernel[1], stride[1], padding[1], dilation[1], ceil, padding[3] - padding[1]}};
}

LayerOp plain_layer(const std::string& type, Tensor (*function)(Tensor)) { return simple(type, function); }

LayerOp conv_layer(int64_t out, const Windows& windows, int64_t groups, bool bias, bool fan_in) {
  const auto build = [=](const Tensors& in, LayerContext& context) {
    const Shape image = image_shape(in[0], windows);
    if (image[0] % groups != 0) {
      throw InputError("its {} groups do not divide the channels of its input of shape {}", groups, to_string(image));
    }
    const Shape filters = {out, image[0] / groups, windows[0].size, windows[1].size};
    const double deviation = kaiming_deviation({filters[fan_in ? 1 : 0], filters[2], filters[3]});
    return with_bias(conv(in[0], context.weight(filters, deviation), windows, groups), bias, context);
  };
  LayerOp op{"conv", build, {}, {{"bias", bias}}};
  set_windows(op, windows);
  set_integers(op, "dilation", {windows[0].dilation, windows[1].dilation}, {1, kMostSize});
  set_integers(op, "out", {out}, kWidth);
  set_integers(op, "groups", {groups}, kWidth);
  if (out % groups != 0) throw InputError("out={}, which is not a multiple of the {} groups", out, groups);
  op.with_outputs = [=](int64_t other) { return conv_layer(other, windows, groups, bias, fan_in); };
  return op;
}

LayerOp linear_layer(int64_t out, bool bias, bool fan_in) {
  const auto build = [=](const Tensors& in, LayerContext& context) {
    const Shape shape = in[0].shape();
    if (shape.size() != 2) {
      const Shape sample(shape.begin() + 1, shape.end());
      throw InputError("it takes vectors such as [{}], but its input has shape {}; put a flatten layer before it",
                       volume(sample), to_string(sample));
    }
    const Tensor weight = context.weight({out, shape[1]}, fan_in ? kaiming_deviation({shape[1]}) : 0.01);
    return with_bias(linear(in[0], weight), bias, context);
  };
  LayerOp op{"linear", build, {}, {{"bias", bias}}};
  set_integers(op, "out", {out}, kWidth);
  op.with_outputs = [=](int64_t other) { return linear_layer(other, bias, fan_in); };
  return op;
}

LayerOp max_pool_layer(const Windows& windows) {
  return pooling(
      "max_pool", [=](Tensor x) { return max_pool(x, windows); }, windows);
}

LayerOp max_pool_layer(Pair kernel) {
  LayerOp op = max_pool_layer(make_windows(kernel, kernel));
  op.numbers = {{"kernel", op.numbers.at("kernel")}};
  op.flags.clear();
  return op;
}

LayerOp avg_pool_layer(const Windows& windows, bool count_padding) {
  LayerOp op = pooling(
      "avg_pool", [=](Tensor x) { return avg_pool(x, windows, count_padding); }, windows);
  op.flags["count_include_pad"] = count_padding;
  return op;
}

LayerOp adaptive_pool_layer(Pair size) {
  LayerOp op = on_images("adaptive_avg_pool", [=](Tensor x) { return adaptive_avg_pool(x, size); });
  set_integers(op, "size", {size[0], size[1]}, {1, kMostSize});
  return op;
}

LayerOp global_pool_layer() {
  return on_images("global_avg_pool", [](Tensor x) { return adaptive_avg_pool(x, {1, 1}); });
}

LayerOp batch_norm_layer(double eps, double momentum) {
  const auto build = [=](const Tensors& in, LayerContext& context) {
    const Shape channels = {in[0].shape()[1]};
    const BatchNormTensors tensors{context.weight(channels, 0, 1), context.parameter("bias", channels, 0),
                                   context.statistic("running_mean", channels, 0),
                                   context.statistic("running_var", channels, 1)};
    context.counter("num_batches_tracked");
    const bool frozen =
        !context.training() || context.is_frozen(tensors.running_mean) || context.is_frozen(tensors.running_var);
    return frozen ? frozen_batch_norm(in[0], tensors, eps) : batch_norm(in[0], tensors, eps, momentum);
  };
  LayerOp op{"batch_norm", build};
  set_numbers(op, "eps", {eps}, kPositive);
  set_numbers(op, "momentum", {momentum}, kFraction);
  return op;
}

LayerOp lrn_layer(const LrnSettings& settings) {
  LayerOp op = on_images("lrn", [=](Tensor x) { return local_response_norm(x, settings); });
  set_integers(op, "size", {settings.size}, {1, kMostSize});
  set_numbers(op, "alpha", {settings.alpha}, {0});
  set_numbers(op, "beta", {settings.beta}, {0});
  set_numbers(op, "k", {settings.k}, kPositive);
  return op;
}

LayerOp dropout_layer(double p) {
  LayerOp op{"dropout", [=](const Tensors& in, LayerContext& context) {
               return context.training() && p > 0 ? dropout(in[0], p, context.name()) : in[0];
             }};
  set_numbers(op, "p", {p}, kFraction);
  return op;
}

LayerOp leaky_relu_layer(double negative_slope) {
  LayerOp op = simple("leaky_relu", [=](Tensor x) { return leaky_relu(x, negative_slope); });
  set_numbers(op, "negative_slope", {negative_slope}, kFraction);
  return op;
}

LayerOp clip_layer(double least, double most) {
  LayerOp op = simple("clip", [=](Tensor x) { return clip(x, least, most); });
  if (least != Bounds().least) set_numbers(op, "min", {least});
  if (most != Bounds().most) set_numbers(op, "max", {most});
  return op;
}

LayerOp unflatten_layer(const Shape& image) {
  LayerOp op = simple("unflatten", [=](Tensor x) { return unflatten(x, {image.at(0), image.at(1), image.at(2)}); });
  set_integers(op, "shape", image, kWidth);
  return op;
}

LayerOp transpose_layer(const std::array<int, 3>& order) {
  LayerOp op = on_images("transpose", [=](Tensor x) { return transpose(x, order); });
  set_integers(op, "order", {order.begin(), order.end()}, {0, 2});
  return op;
}

LayerOp pad_layer(Sides sides, double value) {
  LayerOp op = on_images("pad", [=](Tensor x) { return pad(x, sides, value); });
  set_integers(op, "padding", {sides.begin(), sides.end()}, {0, kMostSize});
  set_numbers(op, "value", {value});
  return op;
}

LayerOp bias_layer() {
  return {"bias", [](const Tensors& in, LayerContext& context) { return with_bias(in[0], true, context); }};
}

LayerOp scale_layer() {
  return {"scale", [](const Tensors& in, LayerContext& context) {
            return multiply(in[0], context.weight({in[0].shape()[1]}, 0, 1));
          }};
}

LayerOp affine_layer(const std::vector<double>& scale, const std::vector<double>& shift) {
  LayerOp op = simple("affine", [=](Tensor x) {
    return affine(x, scale.empty() ? std::vector{1.0} : scale, shift.empty() ? std::vector{0.0} : shift);
  });
  set_numbers(op, "scale", scale);
  set_numbers(op, "shift", shift);
  return op;
}

LayerOp add_layer() { return joining("add", add); }
LayerOp multiply_layer() { return joining("multiply", multiply); }

LayerOp concat_layer(int dim) {
  LayerOp op{"concat", [=](const Tensors& in, LayerContext& /*context*/) { return concat(in, dim); }};
  set_integers(op, "dim", {dim}, {1, 3});
  return op;
}

LayerOp gelu_layer(bool with_tanh) {
  LayerOp op = simple("gelu", with_tanh ? ops::gelu_tanh : ops::gelu);
  op.flags["tanh"] = with_tanh;
  return op;
}

LayerOp elu_layer(double alpha) {
  LayerOp op = simple("elu", [=](Tensor x) { return ops::elu(x, alpha); });
  set_numbers(op, "alpha", {alpha}, kPositive);
  return op;
}

LayerOp prelu_layer() {
  return {"prelu", [](const Tensors& in, LayerContext& context) {
            const Tensor last = ops::move_dim(in[0], 1, -1);
            return ops::move_dim(ops::prelu(last, context.weight({last.shape().back()}, 0, 0.25)), -1, 1);
          }};
}

LayerOp layer_norm_layer(double eps) {
  LayerOp op{"layer_norm", [=](const Tensors& in, LayerContext& context) {
               const Shape channels = {in[0].shape()[1]};
               const Tensor weight = context.weight(channels, 0, 1);
               return ops::move_dim(
                   ops::layer_norm(ops::move_dim(in[0], 1, -1), weight, context.parameter("bias", channels, 0), eps),
                   -1, 1);
             }};
  set_numbers(op, "eps", {eps}, kPositive);
  return op;
}

LayerOp group_norm_layer(int64_t groups, double eps) {
  LayerOp op{"group_norm", [=](const Tensors& in, LayerContext& context) {
               const Shape channels = {in[0].shape()[1]};
               const Tensor weight = context.weight(channels, 0, 1);
               return ops::group_norm(in[0], groups, weight, context.parameter("bias", channels, 0), eps);
             }};
  set_integers(op, "groups", {groups}, kWidth);
  set_numbers(op, "eps", {eps}, kPositive);
  return op;
}

LayerOp stochastic_depth_layer(double p) {
  LayerOp op{"stochastic_depth", [=](const Tensors& in, LayerContext& context) {
               return context.training() && p > 0 ? ops::stochastic_depth(in[0], p, context.name()) : in[0];
             }};
  set_numbers(op, "p", {p}, kFraction);
  return op;
}

LayerOp resize_layer(Pair size, bool bilinear) {
  LayerOp op = on_images(
      "resize", [=](Tensor x) { return bilinear ? ops::resize_bilinear(x, size) : ops::resize_nearest(x, size); });
  set_integers(op, "size", {size[0], size[1]}, {1, kMostSize});
  op.flags["bilinear"] = bilinear;
  return op;
}

LayerOp conv_transpose_layer(int64_t out, const Windows& windows, bool bias) {
  const auto build = [=](const Tensors& in, LayerContext& context) {
    const Shape filters = {image_shape(in[0])[0], out, windows[0].size, windows[1].size};
    return with_bias(
        ops::conv_transpose(in[0], context.weight(filters, kaiming_deviation({out, filters[2], filters[3]})), windows),
        bias, context);
  };
  LayerOp op{"conv_transpose", build, {}, {{"bias", bias}}};
  set_windows(op, windows);
  set_integers(op, "out", {out}, kWidth);
  return op;
}

}  // namespace soybean
