#include "models/onnx/attributes.h"

#include <algorithm>

#include "engine/core/text.h"

namespace soybean {
namespace {

/// An attribute's value, or each of a list's.
std::vector<std::string> spell(const OnnxAttribute& attribute) {
  if (const auto* text = std::get_if<std::string>(&attribute)) return {*text};
  if (const auto* real = std::get_if<float>(&attribute)) return {fmt::format("{}", *real)};
  if (const auto* integer = std::get_if<int64_t>(&attribute)) return {std::to_string(*integer)};
  if (!std::holds_alternative<Shape>(attribute)) return {"..."};
  std::vector<std::string> items;
  for (const int64_t item : std::get<Shape>(attribute)) items.push_back(std::to_string(item));
  return items;
}

}  // namespace

std::vector<std::string> unsupported_attributes(const OnnxNode& node, std::string_view understood) {
  const std::vector<std::string> words = split_text(understood, ' ');
  std::vector<std::string> unsupported;
  for (const auto& [name, attribute] : node.attributes) {
    const std::vector<std::string> values = spell(attribute);
    const auto allows = [&, key = name](const std::string& value) {
      return std::ranges::count(words, key + "=" + value) > 0;
    };
    const bool is_free = !name.empty() && std::ranges::count(words, name) > 0;
    if (!is_free && (values.empty() || !std::ranges::all_of(values, allows)))
      unsupported.push_back(name + fmt::format("={}", fmt::join(values, ",")));
  }
  return unsupported;
}

double as_typed(double value) { return parse_real(fmt::format("{}", static_cast<float>(value))).value_or(value); }

}  // namespace soybean
