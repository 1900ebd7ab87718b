#include <algorithm>

#include "models/onnx/attributes.h"
#include "models/onnx/shapes.h"
#include "models/onnx/spelled_out.h"
#include "ops/lrn/lrn.h"

namespace soybean {
namespace {

/// The inputs of the gathered node.
enum LrnInput { Image, Volume, Pads, PadValue, Alpha, Offset, Beta, MeanShape };

/// Finds the node that made a value.
class Producers {
 public:
  explicit Producers(const OnnxFile& file) {
    for (const OnnxNode& node : file.nodes) {
      if (!node.outputs.empty() && node.domain.empty()) nodes_.emplace(node.outputs.front(), &node);
    }
  }

  /// That of `reader`'s input `i`, if it is an `op` with a first input. Null otherwise, and for a null `reader`.
  const OnnxNode* of(const OnnxNode* reader, size_t i, std::string_view op) const {
    const OnnxNode* node = reader != nullptr && reader->has_input(i) ? find(reader->inputs[i]) : nullptr;
    return node != nullptr && node->op == op && node->has_input(0) ? node : nullptr;
  }

  /// The same for its first input, looking back past a few nodes that only give it another shape.
  const OnnxNode* behind_views(const OnnxNode* reader, std::string_view op) const {
    const OnnxNode* node = reader != nullptr ? find(reader->inputs.front()) : nullptr;
    for (int views = 0; node != nullptr && node->has_input(0) && views < 4; ++views) {
      if (node->op == op) return node;
      node = find(viewed_by(*node));
    }
    return nullptr;
  }

 private:
  const OnnxNode* find(const std::string& value) const {
    const auto found = nodes_.find(value);
    return value.empty() || found == nodes_.end() ? nullptr : found->second;
  }

  /// Empty unless the node's output is one value's elements in their order.
  static std::string viewed_by(const OnnxNode& node) {
    const auto is_view = [](const OnnxNode& one) {
      return one.has_input(0) &&
             (one.op == "Reshape" || one.op == "Squeeze" || one.op == "Unsqueeze" || one.op == "Identity");
    };
    if (node.op != "If") return is_view(node) ? node.inputs.front() : "";
    // The older exporter squeezes under a condition.
    std::set<std::string> sources;
    for (const OnnxNode& inner : node.inner) {
      if (inner.op != "Constant") sources.insert(is_view(inner) ? inner.inputs.front() : "");
    }
    return sources.size() == 1 ? *sources.begin() : "";
  }

  std::map<std::string, const OnnxNode*> nodes_;
};

/// The window's depth if it only slides along the depth of a volume, a step at a time; otherwise 0.
int64_t depth_of_window(const OnnxNode& pool) {
  static const std::map<std::string, OnnxAttribute> plain = {
      {"strides", Shape(3, 1)}, {"dilations", Shape(3, 1)}, {"pads", Shape(6)}, {"auto_pad", std::string("NOTSET")}};
  int64_t depth = 0;
  for (const auto& [key, value] : pool.attributes) {
    if (const Shape* kernel = std::get_if<Shape>(&value); key == "kernel_shape" && kernel != nullptr) {
      if (kernel->size() == 3 && (*kernel)[1] == 1 && (*kernel)[2] == 1) depth = kernel->front();
    } else if (key != "ceil_mode" && key != "count_include_pad" && (!plain.contains(key) || plain.at(key) != value)) {
      return 0;
    }
  }
  return depth;
}

/// x / (alpha * mean + k) ^ beta, where the mean is a pool along the channels of x * x, padded, as a volume.
std::optional<OnnxNode> as_lrn(const OnnxNode& divide, const Producers& producers) {
  const OnnxNode* power = divide.op == "Div" && divide.domain.empty() ? producers.of(&divide, 1, "Pow") : nullptr;
  const OnnxNode* offset = producers.of(power, 0, "Add");
  const OnnxNode* scale = producers.of(offset, 0, "Mul");
  const OnnxNode* pool = producers.behind_views(scale, "AveragePool");
  const OnnxNode* pad = producers.of(pool, 0, "Pad");
  // Before opset 11, the pool's own padding, which is none, has a node too.
  if (pad != nullptr && pad->attributes.contains("pads") && pad->attributes.at("pads") == OnnxAttribute(Shape(10)))
    pad = producers.of(pad, 0, "Pad");
  const OnnxNode* volume = producers.of(pad, 0, "Reshape");
  const OnnxNode* square = producers.behind_views(volume, "Mul");
  const OnnxNode* back = producers.of(scale, 0, "Reshape");
  if (back == nullptr && producers.of(scale, 0, "Squeeze") == nullptr && producers.of(scale, 0, "If") == nullptr)
    return std::nullopt;
  if (square == nullptr || square->inputs != std::vector(2, divide.inputs.front()) || pad->has_input(3) ||
      depth_of_window(*pool) < 1)
    return std::nullopt;

  const auto input = [](const OnnxNode* node, size_t i) {
    return node != nullptr && node->has_input(i) ? node->inputs[i] : "";
  };
  OnnxNode lrn{kGatheredLrn,
               {divide.inputs.front(), input(volume, 1), input(pad, 1), input(pad, 2), input(scale, 1),
                input(offset, 1), input(power, 1), input(back, 1)},
               divide.outputs,
               pad->attributes,
               divide.name};
  lrn.attributes["size"] = depth_of_window(*pool);
  return lrn;
}

Term read_gathered_lrn(Reading& r) {
  const Term x = r.input(Image);
  const int64_t size = r.node().integer("size", 0);
  const Shape volume = reshaped(x.shape, r.target_shape(x, Volume), false);
  if (x.shape.size() != 4 || volume.size() != 5 || volume[0] != x.shape[0] || volume[1] != 1 ||
      volume[2] != x.shape[1] || r.integers("pads", Pads) != Shape{0, 0, size / 2, 0, 0, 0, 0, (size - 1) / 2, 0, 0} ||
      r.number("value", PadValue).value_or(0) != 0)
    throw InputError("a window that is not centred on each channel");
  const Shape mean =
      r.node().has_input(MeanShape) ? reshaped(volume, r.target_shape(x, MeanShape), false) : squeezed(volume, {1});
  if (mean != x.shape) throw InputError("a divisor of shape {}", to_string(mean));
  const auto number = [&](LrnInput i) {
    const std::optional<double> value = r.number("", i);
    if (!value) throw InputError("a coefficient missing");
    return as_typed(*value);
  };
  const LrnSettings settings{size, number(Alpha), number(Beta), number(Offset)};
  return on_channels(
      r, [&](Tensor images) { return local_response_norm(images, settings); }, false);
}

}  // namespace

OnnxFile gather_lrn_nodes(OnnxFile file) {
  const Producers producers(file);
  for (OnnxNode& node : file.nodes) {
    if (std::optional<OnnxNode> lrn = as_lrn(node, producers)) node = std::move(*lrn);
  }
  return file;
}

OnnxRules gathered_lrn_rule() { return {{kGatheredLrn, rule_of("mode=constant pads size value", read_gathered_lrn)}}; }

}  // namespace soybean
