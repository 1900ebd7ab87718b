#include "models/layers.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/activation/activation.h"
#include "ops/arithmetic/arithmetic.h"
#include "ops/batch_norm/batch_norm.h"
#include "ops/bias/bias.h"
#include "ops/concat/concat.h"
#include "ops/conv/conv.h"
#include "ops/dropout/dropout.h"
#include "ops/flatten/flatten.h"
#include "ops/linear/linear.h"
#include "ops/lrn/lrn.h"
#include "ops/pool/pool.h"
#include "ops/relu/relu.h"
#include "ops/transpose/transpose.h"

namespace soybean {
namespace {

constexpr Bounds kWidth = {1, 1 << 30};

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

LayerBuilder read_conv(const Fields& fields, const LayerDefaults& defaults) {
  const int64_t out = fields.integer("out", kWidth);
  const Windows windows = read_windows(fields, false);
  const int64_t groups = fields.integer("groups", kWidth, 1);
  if (out % groups != 0) throw fields.refuse("out", fmt::format("a multiple of the {} groups", groups));
  const bool bias = fields.boolean("bias", true);
  const bool fan_in = fields.choice("init", init_names(), defaults.init) == "kaiming";
  return [=](const Tensors& in, LayerContext& context) {
    const Tensor x = in[0];
    const Shape image = image_shape(x, windows);
    if (image[0] % groups != 0) {
      throw InputError("its {} groups do not divide the channels of its input of shape {}", groups, to_string(image));
    }
    const Shape filters = {out, image[0] / groups, windows[0].size, windows[1].size};
    const double deviation = kaiming_deviation({filters[fan_in ? 1 : 0], filters[2], filters[3]});
    return with_bias(conv(x, context.parameter("weight", filters, deviation), windows, groups), bias, context);
  };
}

LayerBuilder read_linear(const Fields& fields, const LayerDefaults& defaults) {
  const int64_t out = fields.integer("out", kWidth);
  const bool bias = fields.boolean("bias", true);
  const bool fan_in = fields.choice("init", init_names(), defaults.init) == "kaiming";
  return [=](const Tensors& in, LayerContext& context) {
    const Tensor x = in[0];
    const Shape shape = x.shape();
    if (shape.size() != 2) {
      const Shape sample(shape.begin() + 1, shape.end());
      throw InputError("it takes vectors such as [{}], but its input has shape {}; put a flatten layer before it",
                       volume(sample), to_string(sample));
    }
    const Tensor weight = context.parameter("weight", {out, shape[1]}, fan_in ? kaiming_deviation({shape[1]}) : 0.01);
    return with_bias(linear(x, weight), bias, context);
  };
}

/// A layer of one input and no parameters.
template <typename Function>
LayerBuilder simple(Function function) {
  return [function](const Tensors& in, LayerContext& /*context*/) { return function(in[0]); };
}

/// The same for one that takes images.
template <typename Function>
LayerBuilder on_images(Function function, const Windows& windows = {}) {
  return simple([=](Tensor x) {
    image_shape(x, windows);
    return function(x);
  });
}

LayerBuilder read_max_pool(const Fields& fields, const LayerDefaults& /*defaults*/) {
  const Windows windows = read_windows(fields, true);
  return on_images([=](Tensor x) { return max_pool(x, windows); }, windows);
}

LayerBuilder read_avg_pool(const Fields& fields, const LayerDefaults& /*defaults*/) {
  const Windows windows = read_windows(fields, true);
  return on_images(
      [=, counted = fields.boolean("count_include_pad", true)](Tensor x) { return avg_pool(x, windows, counted); },
      windows);
}

LayerBuilder read_adaptive_pool(const Fields& fields, const LayerDefaults& /*defaults*/) {
  return on_images([size = read_pair(fields, "size", 1)](Tensor x) { return adaptive_avg_pool(x, size); });
}

LayerBuilder read_global_pool(const Fields& /*fields*/, const LayerDefaults& /*defaults*/) {
  return on_images([](Tensor x) { return adaptive_avg_pool(x, {1, 1}); });
}

LayerBuilder read_batch_norm(const Fields& fields, const LayerDefaults& /*defaults*/) {
  return [eps = fields.real("eps", {1e-30}, kBatchNormEps),
          momentum = fields.real("momentum", {0, 1}, kBatchNormMomentum)](const Tensors& in, LayerContext& context) {
    const Shape channels = {in[0].shape()[1]};
    const BatchNormTensors tensors{context.parameter("weight", channels, 0, 1), context.parameter("bias", channels, 0),
                                   context.statistic("running_mean", channels, 0),
                                   context.statistic("running_var", channels, 1)};
    const bool frozen =
        !context.training() || context.is_frozen(tensors.running_mean) || context.is_frozen(tensors.running_var);
    return frozen ? frozen_batch_norm(in[0], tensors, eps) : batch_norm(in[0], tensors, eps, momentum);
  };
}

LayerBuilder read_bias(const Fields& /*fields*/, const LayerDefaults& /*defaults*/) {
  return [](const Tensors& in, LayerContext& context) { return with_bias(in[0], true, context); };
}

LayerBuilder read_scale(const Fields& /*fields*/, const LayerDefaults& /*defaults*/) {
  return [](const Tensors& in, LayerContext& context) {
    return multiply(in[0], context.parameter("weight", {in[0].shape()[1]}, 0, 1));
  };
}

LayerBuilder read_affine(const Fields& fields, const LayerDefaults& /*defaults*/) {
  const auto numbers = [&](const char* key, double fallback) {
    return fields.find(key) != nullptr ? fields.reals(key, {}) : std::vector{fallback};
  };
  return simple(
      [scale = numbers("scale", 1), shift = numbers("shift", 0)](Tensor x) { return affine(x, scale, shift); });
}

LayerBuilder read_leaky_relu(const Fields& fields, const LayerDefaults& /*defaults*/) {
  return simple(
      [slope = fields.real("negative_slope", {0, 1}, kLeakyReluSlope)](Tensor x) { return leaky_relu(x, slope); });
}

LayerBuilder read_clip(const Fields& fields, const LayerDefaults& /*defaults*/) {
  return simple([least = fields.real("min", {}, Bounds().least),
                 most = fields.real("max", {}, Bounds().most)](Tensor x) { return clip(x, least, most); });
}

LayerBuilder read_pad(const Fields& fields, const LayerDefaults& /*defaults*/) {
  fields.require("padding");
  return on_images(
      [sides = read_padding(fields), value = fields.real("value", {}, 0)](Tensor x) { return pad(x, sides, value); });
}

LayerBuilder read_transpose(const Fields& fields, const LayerDefaults& /*defaults*/) {
  const std::vector<int64_t> order = fields.integers("order", {0, 2});
  if (!std::ranges::is_permutation(order, Shape{0, 1, 2})) throw fields.refuse("order", "0, 1 and 2 in some order");
  return on_images([=](Tensor x) {
    return transpose(x, {static_cast<int>(order[0]), static_cast<int>(order[1]), static_cast<int>(order[2])});
  });
}

LayerBuilder read_unflatten(const Fields& fields, const LayerDefaults& /*defaults*/) {
  const Shape shape = fields.integers("shape", kWidth);
  if (shape.size() != 3) throw fields.refuse("shape", "[channels, height, width]");
  return simple([=](Tensor x) { return unflatten(x, {shape[0], shape[1], shape[2]}); });
}

template <Tensor (*Function)(Tensor, Tensor)>
LayerBuilder read_join(const Fields& /*fields*/, const LayerDefaults& /*defaults*/) {
  return [](const Tensors& in, LayerContext& /*context*/) {
    return std::accumulate(in.begin() + 1, in.end(), in[0], Function);
  };
}

LayerBuilder read_concat(const Fields& fields, const LayerDefaults& /*defaults*/) {
  return [dim = static_cast<int>(fields.integer("dim", {1, 3}, 1))](const Tensors& in, LayerContext& /*context*/) {
    return concat(in, dim);
  };
}

LayerBuilder read_lrn(const Fields& fields, const LayerDefaults& /*defaults*/) {
  LrnSettings settings;
  settings.size = fields.integer("size", {1, kMostSize});
  settings.alpha = fields.real("alpha", {0}, settings.alpha);
  settings.beta = fields.real("beta", {0}, settings.beta);
  settings.k = fields.real("k", {1e-30}, settings.k);
  return on_images([=](Tensor x) { return local_response_norm(x, settings); });
}

LayerBuilder read_dropout(const Fields& fields, const LayerDefaults& defaults) {
  return [p = fields.real("p", {0, 1}, 0.5), name = defaults.name](const Tensors& in, LayerContext& context) {
    const Tensor x = in[0];
    return context.training() && p > 0 ? dropout(x, p, name) : x;
  };
}

template <Tensor (*Function)(Tensor)>
LayerBuilder read_plain(const Fields& /*fields*/, const LayerDefaults& /*defaults*/) {
  return simple(Function);
}

}  // namespace

const std::vector<LayerType>& layer_types() {
  static const std::vector<LayerType> types = {
      {"conv", {"out", "kernel", "stride", "padding", "dilation", "groups", "bias", "init"}, read_conv},
      {"linear", {"out", "bias", "init"}, read_linear},
      {"max_pool", {"kernel", "stride", "padding", "ceil"}, read_max_pool},
      {"avg_pool", {"kernel", "stride", "padding", "ceil", "count_include_pad"}, read_avg_pool},
      {"adaptive_avg_pool", {"size"}, read_adaptive_pool},
      {"global_avg_pool", {}, read_global_pool},
      {"batch_norm", {"eps", "momentum"}, read_batch_norm},
      {"lrn", {"size", "alpha", "beta", "k"}, read_lrn},
      {"dropout", {"p"}, read_dropout},
      {"relu", {}, read_plain<relu>},
      {"leaky_relu", {"negative_slope"}, read_leaky_relu},
      {"sigmoid", {}, read_plain<sigmoid>},
      {"tanh", {}, read_plain<tanh>},
      {"clip", {"min", "max"}, read_clip},
      {"flatten", {}, read_plain<flatten>},
      {"unflatten", {"shape"}, read_unflatten},
      {"transpose", {"order"}, read_transpose},
      {"pad", {"padding", "value"}, read_pad},
      {"bias", {}, read_bias},
      {"scale", {}, read_scale},
      {"affine", {"scale", "shift"}, read_affine},
      {"add", {}, read_join<add>, {2}},
      {"multiply", {}, read_join<multiply>, {2, 2}},
      {"concat", {"dim"}, read_concat, {2}},
  };
  return types;
}

const std::vector<std::string>& init_names() {
  static const std::vector<std::string> names = {"default", "kaiming"};
  return names;
}

}  // namespace soybean
