#include "models/yaml/layer_keys.h"

#include <algorithm>

#include "engine/core/text.h"

#include "models/yaml/layer_types.h"

namespace soybean {
namespace {

std::vector<int> read_from(const Fields& fields, const LayerType& type, const std::vector<Layer>& earlier) {
  if (fields.find("from") == nullptr && type.inputs.least == 1) return {static_cast<int>(earlier.size()) - 1};
  const std::string& origin = fields.require("from").origin;
  std::vector<int> inputs;
  for (const std::string& name : fields.texts("from")) {
    const auto found =
        std::find_if(earlier.rbegin(), earlier.rend(), [&](const Layer& layer) { return same_name(layer.name, name); });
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

std::optional<int> read_tie(const Fields& fields, const std::string& owner, const std::vector<Layer>& earlier) {
  if (fields.find("tie") == nullptr) return std::nullopt;
  const std::string name = fields.text("tie");
  std::vector<std::string> names;
  for (const Layer& layer : earlier) {
    if (same_name(layer.name, name)) return static_cast<int>(names.size());
    names.push_back(layer.name);
  }
  throw InputError("{}: {} is tied to '{}', which is no earlier layer{}", fields.require("tie").origin, owner, name,
                   names.empty() ? "" : "; " + suggest(name, names));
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
  const std::string name = read_name(any, std::to_string(earlier.size()));
  const LayerType& type =
      layer_types()[std::ranges::find(type_names, any.choice("type", type_names)) - type_names.begin()];
  const std::string owner = fmt::format("{} '{}'", type.name, name);
  const Fields fields(&node, owner);
  keys.insert(keys.end(), type.keys.begin(), type.keys.end());
  fields.allow(keys);
  std::vector<int> inputs = read_from(fields, type, earlier);
  return {name,
          node.origin,
          type.name,
          type.read(fields, init),
          std::move(inputs),
          any.texts("split"),
          read_tie(fields, owner, earlier)};
}

}  // namespace soybean
