#include "models/hugging_face/json_files.h"

#include "engine/core/error.h"
#include "engine/core/file.h"
#include "engine/core/file_kind.h"
#include "engine/core/text.h"

namespace soybean {

ConfigJson read_json_map(const std::filesystem::path& path) {
  refuse_known_kind(path, "JSON");
  const auto limit_depth = [&](int depth, auto /*event*/, auto& /*value*/) {
    if (depth > 16) throw InputError("{} is nested too deeply to be a config", path.string());
    return true;
  };
  try {
    ConfigJson content = ConfigJson::parse(read_text_file(path, kMaxYamlFileBytes), limit_depth);
    if (content.is_object()) return content;
  } catch (const ConfigJson::exception& error) {
    throw InputError("{} is not JSON: {}", path.string(), error.what());
  }
  throw InputError("{} must be a JSON object of keys and values", path.string());
}

YamlNode as_yaml(const ConfigJson& value, const std::string& origin) {
  using enum YamlNode::Kind;
  YamlNode node{value.is_object()  ? Map
                : value.is_array() ? List
                : value.is_null()  ? Null
                                   : Scalar,
                origin,
                "",
                "",
                {}};
  if (node.kind == Scalar) node.text = value.is_string() ? value.get<std::string>() : value.dump();
  if (!value.is_structured()) return node;
  for (const auto& [key, item] : value.items())
    node.items.emplace_back(as_yaml(item, origin)).key = value.is_object() ? key : "";
  return node;
}

ConfigJson as_config_json(const YamlNode& node) {
  if (node.kind == YamlNode::Kind::Null) return nullptr;
  if (node.kind == YamlNode::Kind::Scalar) {
    if (const std::string word = lower_case(node.text); word == "true" || word == "false") return word == "true";
    if (const std::optional<int64_t> whole = parse_integer(node.text)) return *whole;
    const std::optional<double> real = parse_real(node.text);
    return real ? ConfigJson(*real) : ConfigJson(node.text);
  }
  ConfigJson all = node.kind == YamlNode::Kind::Map ? ConfigJson::object() : ConfigJson::array();
  for (const YamlNode& item : node.items) (all.is_object() ? all[item.key] : all.emplace_back()) = as_config_json(item);
  return all;
}

std::string config_text(const ConfigJson& config) {
  return config.dump(2, ' ', false, ConfigJson::error_handler_t::replace) + "\n";
}

}  // namespace soybean
