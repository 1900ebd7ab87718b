#include "engine/core/fields.h"

#include <algorithm>
#include <cmath>

#include "engine/core/text.h"

namespace soybean {
namespace {

constexpr const char* kBracketsHint = "write a list in [square brackets]";

std::string in_words(std::string_view noun, Bounds bounds) {
  if (std::isinf(bounds.least)) return std::string(noun);
  if (std::isinf(bounds.most)) return fmt::format("{} of at least {}", noun, bounds.least);
  return fmt::format("{} from {} to {}", noun, bounds.least, bounds.most);
}

bool within(double value, Bounds bounds) { return value >= bounds.least && value <= bounds.most; }

}  // namespace

Fields::Fields(const YamlNode* map, std::string owner) : map_(map), owner_(std::move(owner)) {
  if (map_ != nullptr && map_->kind != YamlNode::Kind::Map) {
    throw InputError("{}: {} must be a map of keys and values, not {}", map_->origin, owner_, map_->describe());
  }
}

void Fields::allow(const std::vector<std::string>& keys) const {
  if (map_ == nullptr) return;
  for (const YamlNode& entry : map_->items) {
    if (std::find(keys.begin(), keys.end(), entry.key) != keys.end()) continue;
    const char* slip = entry.key.find(':') != std::string::npos ? "put a space after the colon"
                       : entry.key.ends_with(')')               ? kBracketsHint
                       : parse_real(entry.key)
                           ? "write a number with a point, not a comma, and a list in [square brackets]"
                           : nullptr;
    throw InputError("{}: {} has no key '{}'; {}", entry.origin, owner_, entry.key,
                     slip != nullptr ? slip : suggest(entry.key, keys));
  }
}

void Fields::require_version(int version) const {
  if (integer("version", {}, version) != version)
    throw refuse("version", fmt::format("{}, the format that this release reads", version));
}

const YamlNode* Fields::find(std::string_view key) const {
  const YamlNode* value = map_ == nullptr ? nullptr : map_->find(key);
  return value == nullptr || value->kind == YamlNode::Kind::Null ? nullptr : value;
}

const YamlNode& Fields::require(std::string_view key) const {
  if (const YamlNode* value = find(key)) return *value;
  throw InputError("{}{} needs a value for '{}'", map_ == nullptr ? "" : map_->origin + ": ", owner_, key);
}

InputError Fields::refuse(std::string_view key, std::string_view wanted) const {
  return refuse(key, require(key), wanted);
}

InputError Fields::refuse(std::string_view key, const YamlNode& value, std::string_view wanted) const {
  return InputError("{}: {}: '{}' must be {}, not {}{}", value.origin, owner_, key, wanted, value.describe(),
                    value.text.starts_with('(') ? std::string("; ") + kBracketsHint : "");
}

int64_t Fields::to_integer(std::string_view key, const YamlNode& value, Bounds bounds) const {
  const std::optional<double> number = parse_real(value.text);
  if (!number || *number != std::floor(*number) || std::abs(*number) > 0x1p53 || !within(*number, bounds)) {
    throw refuse(key, value, in_words("a whole number", bounds));
  }
  return static_cast<int64_t>(*number);
}

double Fields::to_real(std::string_view key, const YamlNode& value, Bounds bounds) const {
  const std::optional<double> number = parse_real(value.text);
  if (!number || !within(*number, bounds)) throw refuse(key, value, in_words("a number", bounds));
  return *number;
}

std::string Fields::to_text(std::string_view key, const YamlNode& value) const {
  if (value.text.empty()) throw refuse(key, value, "some text");
  return value.text;
}

std::string Fields::to_choice(std::string_view key, const YamlNode& value,
                              const std::vector<std::string>& words) const {
  std::string word = lower_case(value.text);
  if (std::find(words.begin(), words.end(), word) != words.end()) return word;
  throw InputError("{}: {} has no {} {}; {}", value.origin, owner_, key, value.describe(), suggest(word, words));
}

int64_t Fields::integer(std::string_view key, Bounds bounds, std::optional<int64_t> fallback) const {
  return fallback && find(key) == nullptr ? *fallback : to_integer(key, require(key), bounds);
}

double Fields::real(std::string_view key, Bounds bounds, std::optional<double> fallback) const {
  return fallback && find(key) == nullptr ? *fallback : to_real(key, require(key), bounds);
}

bool Fields::boolean(std::string_view key, bool fallback) const {
  if (find(key) == nullptr) return fallback;
  const std::string word = lower_case(require(key).text);
  if (word == "true" || word == "yes" || word == "on") return true;
  if (word == "false" || word == "no" || word == "off") return false;
  throw refuse(key, "true or false");
}

std::string Fields::text(std::string_view key, std::optional<std::string> fallback) const {
  return fallback && find(key) == nullptr ? *fallback : to_text(key, require(key));
}

std::string Fields::choice(std::string_view key, const std::vector<std::string>& words,
                           std::optional<std::string> fallback) const {
  return fallback && find(key) == nullptr ? *fallback : to_choice(key, require(key), words);
}

std::vector<const YamlNode*> Fields::list(std::string_view key) const {
  const YamlNode* value = find(key);
  if (value == nullptr) return {};
  if (value->kind != YamlNode::Kind::List) return {value};
  std::vector<const YamlNode*> items;
  for (const YamlNode& item : value->items) items.push_back(&item);
  return items;
}

std::vector<int64_t> Fields::integers(std::string_view key, Bounds bounds) const {
  std::vector<int64_t> values;
  for (const YamlNode* item : list(key)) values.push_back(to_integer(key, *item, bounds));
  return values;
}

std::vector<double> Fields::reals(std::string_view key, Bounds bounds) const {
  std::vector<double> values;
  for (const YamlNode* item : list(key)) values.push_back(to_real(key, *item, bounds));
  return values;
}

std::vector<std::string> Fields::texts(std::string_view key) const {
  std::vector<std::string> values;
  for (const YamlNode* item : list(key)) values.push_back(to_text(key, *item));
  return values;
}

}  // namespace soybean
