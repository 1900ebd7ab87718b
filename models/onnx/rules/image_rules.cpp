#include <cmath>

#include "models/onnx/attributes.h"
#include "models/onnx/reading.h"
#include "models/onnx/windows.h"
#include "ops/ops.h"

namespace soybean {

namespace {

Windows windows_on(const Reading& r, Tensor x, const Shape& kernel) {
  const Shape shape = x.shape();
  return windows_of(r.node(), {shape.begin() + 1, shape.end()}, pair_of(r.node(), "kernel_shape", kernel));
}

Tensor transposed_conv(const Reading& r, Tensor x, Tensor filters, int64_t groups) {
  const Shape extra = r.node().integers("output_padding", {0, 0});
  if (extra.size() != 2) throw InputError("output_padding={}", to_string(extra));
  return ops::conv_transpose(x, filters, windows_on(r, x, {filters.shape()[2], filters.shape()[3]}), groups,
                             {extra[0], extra[1]});
}

Term read_conv_node(Reading& r) {
  const bool is_transposed = r.node().op == "ConvTranspose";
  const Term weight = r.weight(1, is_transposed ? 1 : 0);
  const int64_t groups = r.node().integer("group", 1);
  if (weight.shape.size() != 4 || weight.varies)
    throw InputError("filters of shape {}, which are not two-dimensional and fixed", to_string(weight.shape));
  if (groups < 1 || weight.shape[0] % groups != 0) throw InputError("group={}", groups);
  const auto op = [&](Tensor x) {
    const Tensor filters = r.shaped(weight, weight.shape);
    const Tensor y = is_transposed ? transposed_conv(r, x, filters, groups)
                                   : conv(x, filters, windows_on(r, x, {weight.shape[2], weight.shape[3]}), groups);
    return r.node().has_input(2) ? add_bias(y, r.as_vector(r.weight(2))) : y;
  };
  return on_channels(r, op, true);
}

Term read_pool(Reading& r) {
  const auto op = [&](Tensor x) {
    const Windows windows = windows_on(r, x, {});
    return r.node().op == "MaxPool" ? max_pool(x, windows)
                                    : avg_pool(x, windows, r.node().integer("count_include_pad", 0) != 0);
  };
  return on_channels(r, op, false);
}

Term read_global_pool(Reading& r) {
  return on_channels(
      r,
      [&](Tensor x) {
        return r.node().op == "GlobalMaxPool" ? ops::largest(x, {2, 3}) : adaptive_avg_pool(x, {1, 1});
      },
      false);
}

Term read_lrn_node(Reading& r) {
  return on_channels(
      r, [&](Tensor x) { return local_response_norm(x, lrn_settings_of(r.node())); }, false);
}

Term read_batch_norm_node(Reading& r) {
  const auto op = [&](Tensor x) {
    // ONNX's momentum is the share of the old value, and PyTorch's that of the new.
    const double momentum = 1 - real_attribute(r.node(), "momentum", 0.9F);
    const BatchNormTensors tensors{r.as_vector(r.parameter(1, "weight")), r.as_vector(r.parameter(2)),
                                   r.statistic(3, "running_mean", momentum), r.statistic(4, "running_var", momentum)};
    const std::string name = x.graph().tensor(tensors.running_mean.id()).name;
    constexpr std::string_view kRole = "running_mean";
    // A file with PyTorch's names came from a model that has this count too, though exporters drop it.
    if (name.ends_with(kRole)) r.builder.counter(name.substr(0, name.size() - kRole.size()) + "num_batches_tracked");
    const double eps = real_attribute(r.node(), "epsilon", 1e-5F);
    const bool frozen =
        !r.builder.training() || r.builder.is_frozen(tensors.running_mean) || r.builder.is_frozen(tensors.running_var);
    return frozen ? frozen_batch_norm(x, tensors, eps) : batch_norm(x, tensors, eps, momentum);
  };
  return on_channels(r, op, true, std::max<size_t>(r.input(0).shape.size(), 2));
}

/// An instance norm has a group for each channel. PyTorch writes a group norm as one, with a scale of ones.
Term read_group_norm_node(Reading& r) {
  const auto op = [&](Tensor x) {
    const auto unless_always = [&](size_t i, double value) {
      const Term term = r.parameter(i);
      const bool is_idle = term.constant != nullptr && !term.is_learned && term.constant->is_uniform() &&
                           term.constant->tensor->at(0) == value;
      return is_idle ? Tensor() : r.as_vector(term);
    };
    const Tensor weight = unless_always(1, 1);
    return ops::group_norm(x, r.node().integer("num_groups", x.shape()[1]), weight, unless_always(2, 0),
                           real_attribute(r.node(), "epsilon", 1e-5F));
  };
  return on_channels(r, op, true, std::max<size_t>(r.input(0).shape.size(), 2));
}

ops::Resampling resampling_of(const Reading& r, int64_t from, int64_t to, double factor) {
  using enum ops::Resampling::Mode;
  const auto word = [&](const char* key, const char* newer, const char* older) {
    return r.node().get<std::string>(key).value_or(r.context.opset > 10 ? newer : older);
  };
  const std::string rounding = word("nearest_mode", "round_prefer_floor", "floor");
  const std::string coordinates = word("coordinate_transformation_mode", "half_pixel", "asymmetric");
  const auto mode = word("mode", "nearest", "nearest") == "linear" ? Linear
                    : rounding == "floor"                          ? Floor
                    : rounding == "ceil"                           ? Ceil
                    : rounding == "round_prefer_ceil"              ? NearestUp
                                                                   : Nearest;
  if (coordinates == "align_corners") {
    // ONNX and PyTorch disagree on this.
    if (std::abs(static_cast<double>(from) * factor - static_cast<double>(to)) > 1e-3)
      throw InputError("align_corners and a scale that gives no whole size");
    return {to, to > 1 ? static_cast<double>(from - 1) / static_cast<double>(to - 1) : 0, 0, mode};
  }
  const bool is_centred = coordinates == "half_pixel" || (coordinates == "pytorch_half_pixel" && to > 1);
  return {to, 1 / factor, is_centred ? 0.5 / factor - 0.5 : 0, mode};
}

Term read_resize_node(Reading& r) {
  Term x = r.input(0);
  const bool by_sizes = r.node().has_input(3);
  const OnnxTensor& given = r.constant(by_sizes ? 3 : r.context.opset > 10 ? 2 : 1);
  Shape axes = r.node().integers("axes");
  for (int64_t dim = 0; !r.node().attributes.contains("axes") && dim < std::ssize(x.shape); ++dim) axes.push_back(dim);
  if (given.size() != std::ssize(axes)) throw InputError("{} scales or sizes for {} axes", given.size(), axes.size());
  for (int64_t i = 0; i < given.size(); ++i) {
    const int axis = Reading::axis_of(x, axes[i]);
    const auto from = static_cast<double>(x.shape.end()[axis]);
    const double factor = by_sizes ? given.at(i) / from : given.at(i);
    if (factor == 1) continue;
    if (!(from * factor >= 1 - 1e-9 && from * factor < 1e9)) throw InputError("a scale of {}", factor);
    const Alignment aligned = r.align({x}, {axis});
    x = r.leave(aligned,
                ops::resample(r.enter(aligned, 0), axis,
                              resampling_of(r, std::llround(from),
                                            static_cast<int64_t>(by_sizes ? given.at(i) : from * factor), factor)));
  }
  return x;
}

}  // namespace

Term on_channels(Reading& r, const std::function<Tensor(Tensor)>& op, bool has_parameters, size_t rank) {
  Term x = r.input(0);
  if (x.shape.size() != rank || x.batch.dim > 0)
    throw InputError("an input of shape {}, which is not a batch of two-dimensional images", to_string(x.shape));
  Shape shape = r.sample_shape(x);
  shape[0] *= x.varies ? r.context.samples : 1;
  const Tensor y = op(r.shaped(x, shape));
  shape = y.shape();
  shape[0] = x.shape[0];
  return {shape, y, nullptr, x.varies, x.batch, false, x.is_learned || has_parameters};
}

OnnxRules image_rules() {
  return {
      {"Conv", rule_of(kConvAttributes, read_conv_node)},
      {"ConvTranspose",
       rule_of("auto_pad=NOTSET auto_pad=VALID dilations group kernel_shape output_padding pads strides",
               read_conv_node)},
      {"MaxPool", rule_of(kMaxPoolAttributes, read_pool)},
      {"AveragePool", rule_of(kAveragePoolAttributes, read_pool)},
      {"GlobalAveragePool", rule_of("", read_global_pool)},
      {"GlobalMaxPool", rule_of("", read_global_pool)},
      {"LRN", rule_of("alpha beta bias size", read_lrn_node)},
      {"BatchNormalization", rule_of("epsilon momentum spatial=1 training_mode", read_batch_norm_node)},
      {"InstanceNormalization", rule_of("epsilon", read_group_norm_node)},
      {"GroupNormalization", rule_of("epsilon num_groups stash_type", read_group_norm_node)},
      {"Upsample", rule_of("mode=nearest mode=linear", read_resize_node)},
      {"Resize",
       rule_of("antialias=0 axes cubic_coeff_a exclude_outside extrapolation_value keep_aspect_ratio_policy=stretch "
               "mode=nearest mode=linear "
               "nearest_mode=floor nearest_mode=ceil nearest_mode=round_prefer_floor nearest_mode=round_prefer_ceil "
               "coordinate_transformation_mode=half_pixel coordinate_transformation_mode=pytorch_half_pixel "
               "coordinate_transformation_mode=align_corners coordinate_transformation_mode=asymmetric",
               read_resize_node)},
  };
}

}  // namespace soybean
