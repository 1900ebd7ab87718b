#include "models/yaml/layer_types.h"

#include <algorithm>
#include <optional>
#include <string_view>
#include <utility>

#include <fmt/format.h>

#include "engine/core/text.h"
#include "models/layers.h"

namespace soybean {
namespace {

/// One number, or [h, w].
Pair read_pair(const Fields& fields, std::string_view key, std::optional<Pair> fallback = {}) {
  if (fallback && fields.find(key) == nullptr) return *fallback;
  const std::vector<int64_t> values = fields.integers(key, {1, kMostSize});
  if (values.empty() || values.size() > 2) throw fields.refuse(key, "one number or [h, w]");
  return {values.front(), values.back()};
}

Sides read_padding(const Fields& fields) {
  if (fields.find("padding") == nullptr) return {};
  const std::vector<int64_t> sides = fields.integers("padding", {0, kMostSize});
  if (sides.empty() || sides.size() == 3 || sides.size() > 4)
    throw fields.refuse("padding", "one number, [h, w] or [top, left, bottom, right]");
  return {sides[0], sides[1 % sides.size()], sides[2 % sides.size()], sides[3 % sides.size()]};
}

/// As in PyTorch, an odd total has its extra row or column at the end.
Sides same_padding(const Fields& fields, Pair kernel, Pair stride, Pair dilation) {
  if (stride != Pair{1, 1})
    throw fields.refuse("padding", "given in numbers where the stride is over 1, as in PyTorch");
  const int64_t rows = dilation[0] * (kernel[0] - 1);
  const int64_t columns = dilation[1] * (kernel[1] - 1);
  return {rows / 2, columns / 2, rows - rows / 2, columns - columns / 2};
}

Windows read_windows(const Fields& fields, bool stride_is_kernel) {
  const Pair kernel = read_pair(fields, "kernel");
  const Pair stride = read_pair(fields, "stride", stride_is_kernel ? kernel : Pair{1, 1});
  const Pair dilation = read_pair(fields, "dilation", Pair{1, 1});
  const YamlNode* given = fields.find("padding");
  const std::string word = given != nullptr ? lower_case(given->text) : "";
  const Sides padding = word == "same"    ? same_padding(fields, kernel, stride, dilation)
                        : word == "valid" ? Sides()
                                          : read_padding(fields);
  return make_windows(kernel, stride, padding, dilation, fields.boolean("ceil", false));
}

bool starts_by_fan_in(const Fields& fields, const std::string& init) {
  return fields.choice("init", init_names(), init) == "kaiming";
}

LayerOp read_conv(const Fields& fields, const std::string& init) {
  const int64_t out = fields.integer("out", kWidth);
  const Windows windows = read_windows(fields, false);
  const int64_t groups = fields.integer("groups", kWidth, 1);
  if (out % groups != 0) throw fields.refuse("out", fmt::format("a multiple of the {} groups", groups));
  return conv_layer(out, windows, groups, fields.boolean("bias", true), starts_by_fan_in(fields, init));
}

LayerOp read_linear(const Fields& fields, const std::string& init) {
  return linear_layer(fields.integer("out", kWidth), fields.boolean("bias", true), starts_by_fan_in(fields, init));
}

LayerOp read_max_pool(const Fields& fields, const std::string& /*init*/) {
  return max_pool_layer(read_windows(fields, true));
}

LayerOp read_avg_pool(const Fields& fields, const std::string& /*init*/) {
  return avg_pool_layer(read_windows(fields, true), fields.boolean("count_include_pad", true));
}

LayerOp read_adaptive_pool(const Fields& fields, const std::string& /*init*/) {
  return adaptive_pool_layer(read_pair(fields, "size"));
}

LayerOp read_batch_norm(const Fields& fields, const std::string& /*init*/) {
  return batch_norm_layer(fields.real("eps", kPositive, 1e-5), fields.real("momentum", kFraction, 0.1));
}

LayerOp read_lrn(const Fields& fields, const std::string& /*init*/) {
  const LrnSettings usual;
  return lrn_layer({fields.integer("size", {1, kMostSize}), fields.real("alpha", {0}, usual.alpha),
                    fields.real("beta", {0}, usual.beta), fields.real("k", kPositive, usual.k)});
}

LayerOp read_dropout(const Fields& fields, const std::string& /*init*/) {
  return dropout_layer(fields.real("p", kFraction, 0.5));
}

LayerOp read_leaky_relu(const Fields& fields, const std::string& /*init*/) {
  return leaky_relu_layer(fields.real("negative_slope", kFraction, kLeakyReluSlope));
}

LayerOp read_clip(const Fields& fields, const std::string& /*init*/) {
  return clip_layer(fields.real("min", {}, Bounds().least), fields.real("max", {}, Bounds().most));
}

LayerOp read_unflatten(const Fields& fields, const std::string& /*init*/) {
  const Shape shape = fields.integers("shape", kWidth);
  if (shape.size() != 3) throw fields.refuse("shape", "[channels, height, width]");
  return unflatten_layer(shape);
}

LayerOp read_transpose(const Fields& fields, const std::string& /*init*/) {
  const std::vector<int64_t> order = fields.integers("order", {0, 2});
  if (!std::ranges::is_permutation(order, Shape{0, 1, 2})) throw fields.refuse("order", "0, 1 and 2 in some order");
  return transpose_layer({static_cast<int>(order[0]), static_cast<int>(order[1]), static_cast<int>(order[2])});
}

LayerOp read_pad(const Fields& fields, const std::string& /*init*/) {
  fields.require("padding");
  return pad_layer(read_padding(fields), fields.real("value", {}, 0));
}

LayerOp read_affine(const Fields& fields, const std::string& /*init*/) {
  for (const char* key : {"scale", "shift"}) {
    if (fields.find(key) != nullptr && fields.reals(key, {}).empty())
      throw fields.refuse(key, "one number, or one for each channel");
  }
  return affine_layer(fields.reals("scale", {}), fields.reals("shift", {}));
}

LayerOp read_concat(const Fields& fields, const std::string& /*init*/) {
  return concat_layer(static_cast<int>(fields.integer("dim", {1, 3}, 1)));
}

LayerOp read_gelu(const Fields& fields, const std::string& /*init*/) {
  return gelu_layer(fields.choice("approximate", {"none", "tanh"}, "none") == "tanh");
}

LayerOp read_elu(const Fields& fields, const std::string& /*init*/) {
  return elu_layer(fields.real("alpha", kPositive, 1));
}

LayerOp read_layer_norm(const Fields& fields, const std::string& /*init*/) {
  return layer_norm_layer(fields.real("eps", kPositive, 1e-5));
}

LayerOp read_group_norm(const Fields& fields, const std::string& /*init*/) {
  return group_norm_layer(fields.integer("groups", kWidth), fields.real("eps", kPositive, 1e-5));
}

LayerOp read_stochastic_depth(const Fields& fields, const std::string& /*init*/) {
  return stochastic_depth_layer(fields.real("p", kFraction));
}

LayerOp read_resize(const Fields& fields, const std::string& /*init*/) {
  return resize_layer(read_pair(fields, "size"),
                      fields.choice("mode", {"nearest", "bilinear"}, "nearest") == "bilinear");
}

LayerOp read_conv_transpose(const Fields& fields, const std::string& /*init*/) {
  return conv_transpose_layer(fields.integer("out", kWidth), read_windows(fields, false), fields.boolean("bias", true));
}

/// The row of a layer that has no settings to read.
LayerType fixed(const LayerOp& op, std::vector<std::string> keys = {}, Bounds inputs = {1, 1}) {
  return {op.type, std::move(keys), [op](const Fields& /*fields*/, const std::string& /*init*/) { return op; }, inputs};
}

}  // namespace

const std::vector<LayerType>& layer_types() {
  static const std::vector<LayerType> types = {
      {"conv", {"out", "kernel", "stride", "padding", "dilation", "groups", "bias", "init", "tie"}, read_conv},
      {"linear", {"out", "bias", "init", "tie"}, read_linear},
      {"max_pool", {"kernel", "stride", "padding", "ceil"}, read_max_pool},
      {"avg_pool", {"kernel", "stride", "padding", "ceil", "count_include_pad"}, read_avg_pool},
      {"adaptive_avg_pool", {"size"}, read_adaptive_pool},
      fixed(global_pool_layer()),
      {"batch_norm", {"eps", "momentum", "tie"}, read_batch_norm},
      {"lrn", {"size", "alpha", "beta", "k"}, read_lrn},
      {"dropout", {"p"}, read_dropout},
      fixed(plain_layer("relu", relu)),
      {"leaky_relu", {"negative_slope"}, read_leaky_relu},
      fixed(plain_layer("sigmoid", sigmoid)),
      fixed(plain_layer("tanh", tanh)),
      {"clip", {"min", "max"}, read_clip},
      fixed(plain_layer("flatten", flatten)),
      {"unflatten", {"shape"}, read_unflatten},
      {"transpose", {"order"}, read_transpose},
      {"pad", {"padding", "value"}, read_pad},
      fixed(bias_layer()),
      fixed(scale_layer(), {"tie"}),
      {"affine", {"scale", "shift"}, read_affine},
      fixed(add_layer(), {}, {2}),
      fixed(multiply_layer(), {}, {2, 2}),
      {"concat", {"dim"}, read_concat, {2}},
      {"gelu", {"approximate"}, read_gelu},
      fixed(plain_layer("silu", ops::silu)),
      fixed(plain_layer("hard_swish", ops::hard_swish)),
      {"elu", {"alpha"}, read_elu},
      fixed(prelu_layer(), {"tie"}),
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
