#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace soybean {

/// A YAML value that remembers where it was written. Aliases and merge keys are already expanded.
struct YamlNode {
  enum class Kind { Null, Scalar, List, Map };

  Kind kind = Kind::Null;
  /// "net.yaml:7", or the flag that set it.
  std::string origin;
  /// Its key, if it is an entry of a map.
  std::string key;
  std::string text;
  /// A list's items or a map's entries.
  std::vector<YamlNode> items;

  /// The map's entry for `name`, or null.
  const YamlNode* find(std::string_view name) const;
  YamlNode* find(std::string_view name);
  /// The value as a message shows it.
  std::string describe() const;
};

inline constexpr int kMaxYamlDepth = 32;
inline constexpr int kMaxYamlNodes = 1'000'000;
inline constexpr size_t kMaxYamlFileBytes = size_t{16} << 20U;

/// `source` names the text in messages. Throws InputError for bad YAML, a repeated key, or too much of it.
YamlNode parse_yaml(const std::string& text, const std::string& source);
/// The map in the built-in text of that name, or else in the file at that path, with a `name` if it had none.
/// `noun` says what it should hold, for messages.
YamlNode open_yaml(const std::string& name_or_path, const std::map<std::string, std::string>& built_in,
                   std::string_view noun);
std::string format_yaml(const YamlNode& node);

/// Sets the value at a dotted `path` to the YAML `value`, or removes it if that is null. A list's item is named by
/// its position from 0, or by its `name`. `origin` is the flag, for messages.
void override_yaml(YamlNode& root, std::string_view path, const std::string& value, const std::string& origin);

}  // namespace soybean
