#include "models/model_words.h"

#include <optional>
#include <set>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "engine/core/text.h"

namespace soybean {
namespace {

std::string plain_spelling(const std::string& text) {
  const std::optional<double> number = parse_real(text);
  return number ? fmt::format("{:.9g}", *number) : lower_case(text);
}

std::string plain_spelling(const YamlNode& value) {
  std::vector<std::string> items;
  for (const YamlNode& item : value.items) items.push_back(plain_spelling(item));
  return plain_spelling(value.text) + fmt::to_string(fmt::join(items, ","));
}

/// A layer of a model file has the keys that were written.
std::set<std::string> written_keys(const YamlNode& layer) {
  std::set<std::string> keys;
  for (const YamlNode& entry : layer.items) {
    const bool computes = entry.key != "name" && entry.key != "type" && entry.key != "split" && entry.key != "init";
    if (computes && entry.kind != YamlNode::Kind::Null)
      keys.insert(fmt::format(" {}={}", entry.key, plain_spelling(entry)));
  }
  return keys;
}

}  // namespace

std::vector<std::string> model_in_words(const Model& model) {
  const Preprocessing& data = model.preprocessing;
  std::vector<std::string> lines = {fmt::format("input {} mean={:.9g} std={:.9g} resize={}", to_string(model.input),
                                                fmt::join(data.mean, ","), fmt::join(data.deviation, ","),
                                                data.resize)};
  if (model.architecture) std::ranges::copy(model.architecture->words, std::back_inserter(lines));
  for (size_t i = 0; i < model.layers.size(); ++i) {
    const Layer& layer = model.layers[i];
    const std::set<std::string> keys = written_keys(model.file.find("layers")->items[i]);
    lines.push_back(fmt::format("{} {}{}", layer.type, layer.name, fmt::join(keys, "")));
  }
  return lines;
}

}  // namespace soybean
