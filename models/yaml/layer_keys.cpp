#include <algorithm>

#include "engine/core/text.h"
#include "models/layers.h"

namespace soybean {
namespace {

std::vector<int> read_from(const Fields& fields, const LayerType& type, const std::vector<Layer>& earlier) {
  if (fields.find("from") == nullptr && type.inputs.least == 1) return {static_cast<int>(earlier.size()) - 1};
  const std::string& origin = fields.require("from").origin;
  std::vector<int> inputs;
  for (const std::string& name : fields.texts("from")) {
    const auto found =
        std::find_if(earlier.rbegin(), earlier.rend(), [&](const Layer& layer) { return layer.name == name; });
    if (found == earlier.rend() && name != kInputName) {
      std::vector<std::string> names = {std::string(kInputName)};
      for (const Layer& layer : earlier) names.push_back(layer.name);
      throw InputError("{}: 'from' has '{}', which is no earlier layer; {}", origin, name, suggest(name, names));
    }
    inputs.push_back(static_cast<int>(earlier.rend() - found) - 1);
  }
  const auto count = static_cast<double>(inputs.size());
  if (count >= type.inputs.least && count <= type.inputs.most) return inputs;
  throw fields.refuse("from", type.inputs.most == 1   ? "one layer"
                              : type.inputs.most == 2 ? "a list of two layers"
                                                      : "a list of two or more layers");
}

}  // namespace

std::string read_name(const Fields& fields, std::string fallback) {
  std::string name = fields.text("name", std::move(fallback));
  if (fields.find("name") != nullptr && !is_plain_text(name))
    throw fields.refuse("name", "UTF-8 text without control characters");
  return name;
}

Layer read_layer(const YamlNode& node, const std::vector<Layer>& earlier, const std::string& init) {
  std::vector<std::string> type_names;
  std::vector<std::string> keys = {"type", "name", "from", "split"};
  for (const LayerType& type : layer_types()) type_names.push_back(type.name);

  const Fields any(&node, fmt::format("layer {}", earlier.size()));
  if (any.find("type") == nullptr) {
    for (const LayerType& type : layer_types()) keys.insert(keys.end(), type.keys.begin(), type.keys.end());
    any.allow(keys);
  }
  Layer layer{read_name(any, std::to_string(earlier.size())),
              any.choice("type", type_names),
              node.origin,
              {},
              any.texts("split")};
  const LayerType& type =
      layer_types()[std::find(type_names.begin(), type_names.end(), layer.type) - type_names.begin()];
  const Fields fields(&node, fmt::format("{} '{}'", layer.type, layer.name));
  keys.insert(keys.end(), type.keys.begin(), type.keys.end());
  fields.allow(keys);
  layer.inputs = read_from(fields, type, earlier);
  layer.keys = node;
  layer.build = type.read(fields, {layer.name, init});
  return layer;
}

Pair read_pair(const Fields& fields, std::string_view key, double least, std::optional<Pair> fallback) {
  if (fallback && fields.find(key) == nullptr) return *fallback;
  const std::vector<int64_t> values = fields.integers(key, {least, kMostSize});
  if (values.empty() || values.size() > 2) throw fields.refuse(key, "one number or [h, w]");
  return {values.front(), values.back()};
}

Windows read_windows(const Fields& fields, bool stride_is_kernel) {
  const Pair kernel = read_pair(fields, "kernel", 1);
  const Pair stride = read_pair(fields, "stride", 1, stride_is_kernel ? kernel : Pair{1, 1});
  const std::array<int64_t, 4> padding = read_padding(fields);
  const Pair dilation = read_pair(fields, "dilation", 1, Pair{1, 1});
  const bool ceil = fields.boolean("ceil", false);
  return {Window{kernel[0], stride[0], padding[0], dilation[0], ceil, padding[2] - padding[0]},
          Window{kernel[1], stride[1], padding[1], dilation[1], ceil, padding[3] - padding[1]}};
}

std::array<int64_t, 4> read_padding(const Fields& fields) {
  if (fields.find("padding") == nullptr) return {};
  const std::vector<int64_t> sides = fields.integers("padding", {0, kMostSize});
  if (sides.empty() || sides.size() == 3 || sides.size() > 4)
    throw fields.refuse("padding", "one number, [h, w] or [top, left, bottom, right]");
  return {sides[0], sides[1 % sides.size()], sides[2 % sides.size()], sides[3 % sides.size()]};
}

}  // namespace soybean
