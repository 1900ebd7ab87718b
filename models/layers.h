#pragma once

#include <array>
#include <string>
#include <vector>

#include "engine/core/fields.h"
#include "models/layer.h"
#include "ops/ops.h"

namespace soybean {

// The layers that readers make. Each throws InputError, as "key=value", for a number out of its bounds.

/// Of a layer's outputs.
inline constexpr Bounds kWidth = {1, 1 << 30};
/// Of a window, a stride or a border.
inline constexpr double kMostSize = 4096;
inline constexpr Bounds kFraction = {0, 1};
inline constexpr Bounds kPositive = {1e-30};

using Pair = std::array<int64_t, 2>;
/// Top, left, bottom and right.
using Sides = std::array<int64_t, 4>;

Windows make_windows(Pair kernel, Pair stride, Sides padding = {}, Pair dilation = {1, 1}, bool ceil = false);

/// One that is an op with no settings, on one input.
LayerOp plain_layer(const std::string& type, Tensor (*function)(Tensor));

/// With `fan_in`, weights start as Kaiming's for their inputs, and otherwise as torchvision's do.
LayerOp conv_layer(int64_t out, const Windows& windows, int64_t groups, bool bias, bool fan_in = false);
LayerOp linear_layer(int64_t out, bool bias, bool fan_in = false);
LayerOp max_pool_layer(const Windows& windows);
/// The same with windows that only tile the image.
LayerOp max_pool_layer(Pair kernel);
LayerOp avg_pool_layer(const Windows& windows, bool count_padding);
LayerOp adaptive_pool_layer(Pair size);
LayerOp global_pool_layer();
LayerOp batch_norm_layer(double eps, double momentum);
LayerOp lrn_layer(const LrnSettings& settings);
LayerOp dropout_layer(double p);
LayerOp leaky_relu_layer(double negative_slope);
/// A bound may be infinite, where there is none.
LayerOp clip_layer(double least, double most);
LayerOp unflatten_layer(const Shape& image);
LayerOp transpose_layer(const std::array<int, 3>& order);
LayerOp pad_layer(Sides sides, double value);
LayerOp bias_layer();
LayerOp scale_layer();
/// Either list may be empty, to leave that step out.
LayerOp affine_layer(const std::vector<double>& scale, const std::vector<double>& shift);
LayerOp add_layer();
LayerOp multiply_layer();
LayerOp concat_layer(int dim);

LayerOp gelu_layer(bool with_tanh);
LayerOp elu_layer(double alpha);

/// With a slope for each channel.
LayerOp prelu_layer();

/// Over the channels of each pixel, or the features of a vector.
LayerOp layer_norm_layer(double eps);

LayerOp group_norm_layer(int64_t groups, double eps);
LayerOp stochastic_depth_layer(double p);
LayerOp resize_layer(Pair size, bool bilinear);
LayerOp conv_transpose_layer(int64_t out, const Windows& windows, bool bias);

}  // namespace soybean
