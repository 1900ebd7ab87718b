#include "models/onnx/export.h"

#include <algorithm>
#include <cmath>

#include "engine/core/error.h"
#include "models/classifier.h"
#include "models/onnx/elementwise.h"
#include "models/onnx/import.h"
#include "ops/pool/adaptive_pool_body.h"

namespace soybean {
namespace {

using Attributes = std::map<std::string, OnnxAttribute>;
using Names = std::vector<std::string>;

/// An initialiser in its place would train, once the file is read again.
OnnxNode constant_node(const std::string& name, OnnxTensor tensor) {
  return {"Constant", {}, {name}, {{"value", std::make_shared<const OnnxTensor>(std::move(tensor))}}, name};
}

/// Writes the nodes of one layer.
class LayerExport {
 public:
  /// `shape` is that of a sample of the first input, and `weight` the name of its weight, if it has one.
  LayerExport(OnnxFile& file, const Layer& layer, Names inputs, Shape shape, std::string weight)
      : file_(file),
        layer_(layer),

        inputs_(std::move(inputs)),
        shape_(std::move(shape)),
        weight_(std::move(weight)) {}

  /// Returns the name of its output.
  std::string write() {
    static const std::map<std::string, std::string> plain = {

        {"flatten", "Flatten"},
        {"multiply", "Mul"},
        {"global_avg_pool", "GlobalAveragePool"},
        {"hard_swish", "HardSwish"}};
    const std::string& type = layer_.op.type;
    const std::string& x = inputs_.front();
    for (const ElementwiseOperator& row : kElementwiseOperators) {
      if (type == row.type) return node(row.onnx, inputs_);
    }
    if (plain.contains(type)) return node(plain.at(type), inputs_);
    if (type == "dropout" || type == "stochastic_depth") return x;
    if (type == "conv") return conv();
    if (type == "linear") return node("Gemm", with_parameters({"weight", "bias"}), {{"transB", int64_t{1}}});
    if (type == "max_pool" || type == "avg_pool") return pool();
    if (type == "adaptive_avg_pool") return adaptive_pool();
    if (type == "batch_norm") {
      return node("BatchNormalization", with_parameters({"weight", "bias", "running_mean", "running_var"}),
                  {{"epsilon", real("eps")}, {"momentum", 1 - real("momentum")}});
    }
    if (type == "lrn") {
      // ONNX Runtime refuses an alpha or beta of zero, where the layer only scales.
      if (real("alpha") == 0 || real("beta") == 0) {
        return node("Mul", {x, constant({{}, false, {std::pow(real("k"), -real("beta"))}})});
      }
      return node(
          "LRN", {x},
          {{"size", whole("size").front()}, {"alpha", real("alpha")}, {"beta", real("beta")}, {"bias", real("k")}});
    }
    if (type == "add") return node(inputs_.size() == 2 ? "Add" : "Sum", inputs_);
    if (type == "concat") return node("Concat", inputs_, {{"axis", whole("dim").front()}});
    if (type == "bias" || type == "scale")
      return per_channel(type == "bias" ? "Add" : "Mul", x, type == "bias" ? layer_.name_of("bias") : weight_);
    if (type == "affine") return affine_step("Add", "shift", affine_step("Mul", "scale", x));
    if (type == "leaky_relu") return node("LeakyRelu", {x}, {{"alpha", real("negative_slope")}});
    if (type == "clip") return node("Clip", {x, scalar("min"), scalar("max")});
    if (type == "pad") {
      const Shape sides = whole("padding");
      return node("Pad", {x, integers({0, 0, sides[0], sides[1], 0, 0, sides[2], sides[3]}), scalar("value")});
    }
    if (type == "transpose") {
      const Shape order = whole("order");
      return node("Transpose", {x}, {{"perm", Shape{0, order[0] + 1, order[1] + 1, order[2] + 1}}});
    }
    if (type != "unflatten") return write_general();
    const Shape image = whole("shape");
    return node("Reshape", {x, integers({-1, image[0], image[1], image[2]})});
  }

 private:
  /// The layers that are read back as general ops.
  std::string write_general() {
    const std::string& type = layer_.op.type;
    const std::string& x = inputs_.front();
    if (type == "silu") return node("Mul", {x, node("Sigmoid", {x})});
    if (type == "gelu") return gelu();
    if (type == "elu") return node("Elu", {x}, {{"alpha", real("alpha")}});
    if (type == "prelu") return per_channel("PRelu", x, weight_);
    if (type == "layer_norm") return layer_norm();
    if (type == "group_norm") return group_norm();
    if (type == "conv_transpose")
      return node("ConvTranspose", with_parameters({"weight", "bias"}),
                  window_attributes(layer_.op.windows, whole("padding")));
    if (type != "resize") throw InputError("{} cannot be written as ONNX", layer_.describe());
    const bool bilinear = layer_.op.flags.at("bilinear");
    const std::string leading = node("Shape", {x}, {{"end", int64_t{2}}});
    return node("Resize", {x, "", "", node("Concat", {leading, integers(whole("size"))}, {{"axis", int64_t{0}}})},
                {{"mode", std::string(bilinear ? "linear" : "nearest")},
                 {"nearest_mode", std::string("floor")},
                 {"coordinate_transformation_mode", std::string(bilinear ? "half_pixel" : "asymmetric")}});
  }

  std::string gelu() {
    const std::string& x = inputs_.front();
    const auto with = [&](const char* op, const std::string& value, float number) {
      return node(op, {value, constant({{}, false, {number}})});
    };
    const std::string odd =
        layer_.op.flags.at("tanh")
            ? node("Tanh", {with("Mul", node("Add", {x, with("Mul", with("Pow", x, 3), 0.044715F)}), 0.79788456F)})
            : node("Erf", {with("Mul", x, 0.70710678F)});
    return node("Mul", {x, with("Mul", with("Add", odd, 1), 0.5F)});
  }

  std::string layer_norm() {
    const auto moved = [&](const std::string& x, const Shape& perm) {
      return shape_.size() == 1 ? x : node("Transpose", {x}, {{"perm", perm}});
    };
    return moved(node("LayerNormalization", {moved(inputs_.front(), {0, 2, 3, 1}), weight_, layer_.name_of("bias")},
                      {{"epsilon", real("eps")}}),
                 {0, 3, 1, 2});
  }

  std::string group_norm() {
    const int64_t groups = whole("groups").front();
    const auto all = [&](float value) { return constant({{groups}, false, std::vector(groups, value)}); };
    const std::string rows =
        node("InstanceNormalization", {node("Reshape", {inputs_.front(), integers({0, groups, -1})}), all(1), all(0)},
             {{"epsilon", real("eps")}});
    return per_channel("Add", per_channel("Mul", node("Reshape", {rows, node("Shape", inputs_)}), weight_),
                       layer_.name_of("bias"));
  }

  /// The running number keeps it apart from every other layer's.
  std::string fresh_name() const { return fmt::format("/{}/{}", layer_.name, file_.nodes.size()); }

  std::string node(const std::string& op, Names inputs, Attributes attributes = {}) {
    while (inputs.back().empty()) inputs.pop_back();
    std::string name = fresh_name();
    file_.nodes.push_back({op, std::move(inputs), {name}, std::move(attributes), name});
    return name;
  }

  std::string constant(OnnxTensor tensor) {
    std::string name = fresh_name();
    file_.nodes.push_back(constant_node(name, std::move(tensor)));
    return name;
  }
  std::string integers(const Shape& values) { return constant({{std::ssize(values)}, true, {}, values}); }
  float real(const char* key) const { return static_cast<float>(layer_.op.numbers.at(key).front()); }
  Shape whole(const char* key) const { return {layer_.op.numbers.at(key).begin(), layer_.op.numbers.at(key).end()}; }
  std::string scalar(const char* key) {
    return layer_.op.numbers.contains(key) ? constant({{}, false, {real(key)}}) : "";
  }

  Names with_parameters(const Names& roles) const {
    Names inputs = inputs_;
    for (const std::string& role : roles) {
      const auto flag = layer_.op.flags.find(role);
      if (flag == layer_.op.flags.end() || flag->second)
        inputs.push_back(role == "weight" ? weight_ : layer_.name_of(role));
    }
    return inputs;
  }

  static Attributes window_attributes(const Windows& windows, const Shape& pads) {
    const auto& [h, w] = windows;
    return {{"kernel_shape", Shape{h.size, w.size}}, {"strides", Shape{h.stride, w.stride}}, {"pads", pads}};
  }

  std::string conv() {
    const auto [h, w] = layer_.op.windows;
    Attributes attributes = window_attributes({h, w}, {h.padding, w.padding, h.padding_after(), w.padding_after()});
    attributes.insert({{"dilations", Shape{h.dilation, w.dilation}}, {"group", whole("groups").front()}});
    return node("Conv", with_parameters({"weight", "bias"}), attributes);
  }

  // Opset 17's ceil_mode keeps a last window that PyTorch drops, so the padding that the windows reach is written out.
  std::string pool() {
    const Windows& windows = layer_.op.windows;
    Shape own(4);
    Shape beyond(4);
    for (size_t i = 0; i < 2; ++i) {
      const Window& window = windows[i];
      const int64_t reached =
          std::max<int64_t>(window.start(window.outputs(shape_[i + 1]) - 1) + window.size - shape_[i + 1], 0);
      own[i] = window.padding;
      own[i + 2] = window.ceil ? std::min(window.padding_after(), reached) : window.padding_after();
      beyond[i + 2] = std::max<int64_t>(reached - own[i + 2], 0);
    }
    const bool averages = layer_.op.type == "avg_pool";
    const bool counts_padding = averages && layer_.op.flags.at("count_include_pad");
    if (counts_padding && beyond != Shape(4)) {
      return node("AveragePool",
                  {node("Pad", {inputs_.front(), integers({0, 0, own[0], own[1], 0, 0, own[2], own[3]})})},
                  window_attributes(windows, beyond));
    }
    Attributes attributes = window_attributes(windows, {own[0], own[1], own[2] + beyond[2], own[3] + beyond[3]});
    if (counts_padding) attributes["count_include_pad"] = int64_t{1};
    return node(averages ? "AveragePool" : "MaxPool", inputs_, attributes);
  }

  std::string per_channel(const std::string& op, const std::string& x, const std::string& vector) {
    return node(op, {x, shape_.size() == 1 ? vector : node("Unsqueeze", {vector, integers({1, 2})})});
  }

  std::string affine_step(const std::string& op, const char* key, const std::string& x) {
    if (!layer_.op.numbers.contains(key)) return x;
    const std::vector<double>& values = layer_.op.numbers.at(key);
    return per_channel(op, x, constant({{std::ssize(values)}, false, {values.begin(), values.end()}}));
  }

  /// ONNX has no such pool. Uneven bins are means by a matrix on each side.
  std::string adaptive_pool() {
    const Shape size = whole("size");
    if (shape_[1] % size[0] == 0 && shape_[2] % size[1] == 0) {
      const Shape kernel = {shape_[1] / size[0], shape_[2] / size[1]};
      return node("AveragePool", inputs_, {{"kernel_shape", kernel}, {"strides", kernel}});
    }
    const auto means = [&](const AdaptiveAxis& axis) {
      OnnxTensor matrix{{axis.outputs, axis.inputs}, false, std::vector<float>(axis.outputs * axis.inputs)};
      for (int64_t p = 0; p < axis.outputs; ++p) {
        std::fill_n(&matrix.reals[p * axis.inputs + axis.begin(p)], axis.end(p) - axis.begin(p),
                    1 / static_cast<float>(axis.end(p) - axis.begin(p)));
      }
      return constant(std::move(matrix));
    };
    const std::string rows = node("MatMul", {means({shape_[1], size[0]}), inputs_.front()});
    return node("MatMul", {rows, node("Transpose", {means({shape_[2], size[1]})})});
  }

  OnnxFile& file_;
  const Layer& layer_;

  Names inputs_;
  Shape shape_;
  std::string weight_;
};

}  // namespace

OnnxFile export_onnx(const Model& model, const StartingWeights& weights) {
  if (model.architecture)
    throw InputError(
        "{} cannot be written as ONNX, which only a model of layers can. Load its model.safetensors in PyTorch, and "
        "export it from there.",
        model.name);
  const std::vector<Shape> outputs = layer_outputs(model);
  OnnxFile file{17, std::string(kOnnxProducer), {{"input", model.input}}, {{"scores", outputs.back()}}, {}, {}, {}};
  Shape& scores = file.outputs.front().shape;
  scores.insert(scores.begin(), -1);
  for (const Parameter& parameter : weights.parameters()) {
    OnnxTensor value{parameter.shape, false, weights.value_of(parameter).values};
    if (parameter.is_constant) {
      file.nodes.push_back(constant_node(parameter.name, std::move(value)));
    } else {
      file.initializers[parameter.name] = std::make_shared<OnnxTensor>(std::move(value));
    }
  }
  const std::vector<std::string> classes = weights.classes(model.class_names());
  if (!classes.empty()) file.metadata["classes"] = format_names(classes);
  if (const YamlNode* data = model.file.find("data")) file.metadata[kOnnxDataKey] = format_yaml(*data);
  if (model.loss.kind != Loss::Kind::CrossEntropy) file.metadata[kOnnxLossKey] = model.loss.name();
  Names values = {"input"};
  Shape& input = file.inputs.front().shape;
  if (model.imported) input = model.imported->own_input;
  if (input.size() == 2) {
    file.initializers["channel axis"] = std::make_shared<OnnxTensor>(OnnxTensor{{1}, true, {}, {1}});
    file.nodes.push_back({"Unsqueeze", {"input", "channel axis"}, {"channels first"}, {}, "channels first"});
  } else if (model.imported && model.imported->channels_last) {
    file.nodes.push_back({"Transpose", values, {"channels first"}, {{"perm", Shape{0, 3, 1, 2}}}, "channels first"});
  }
  if (!file.nodes.empty() && file.nodes.back().name == "channels first") values = file.nodes.back().outputs;
  input.insert(input.begin(), -1);
  for (const Layer& layer : model.layers) {
    Names inputs;
    for (const int from : layer.inputs) inputs.push_back(values[from + 1]);
    const int first = layer.inputs.front();
    const Layer* owner = &layer;
    while (owner->tie) owner = &model.layers[*owner->tie];
    values.push_back(
        LayerExport(file, layer, inputs, first < 0 ? model.input : outputs[first], owner->name_of("weight")).write());
  }
  const bool keeps_softmax = model.imported && !model.imported->last_softmax.empty() && model.loss.is_regression();
  file.nodes.push_back(
      {keeps_softmax ? model.imported->last_softmax : "Identity", {values.back()}, {"scores"}, {}, "scores"});
  return file;
}

}  // namespace soybean
