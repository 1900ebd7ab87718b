#include "data/formats/token_lines.h"

#include <algorithm>
#include <limits>
#include <set>
#include <string_view>

#include <nlohmann/json.hpp>

#include "engine/core/error.h"
#include "engine/core/file.h"
#include "engine/core/text.h"

namespace soybean {
namespace {

std::string_view text_of(const MappedFile& file) {
  return {reinterpret_cast<const char*>(file.data.get()), file.bytes};
}

std::string_view take_line(std::string_view& text) {
  const std::string_view line = text.substr(0, text.find('\n'));
  text.remove_prefix(std::min(line.size() + 1, text.size()));
  return line;
}

/// Appends a list of whole numbers. Returns false if the value is no such list.
bool append_numbers(const nlohmann::json& list, std::vector<int32_t>& numbers) {
  if (!list.is_array()) return false;
  for (const nlohmann::json& item : list) {
    if (!item.is_number_integer() || std::abs(item.get<double>()) > std::numeric_limits<int32_t>::max()) return false;
    numbers.push_back(item.get<int32_t>());
  }
  return true;
}

StoredArray as_array(const std::filesystem::path& path, std::vector<int32_t> numbers) {
  const auto owner = std::make_shared<std::vector<int32_t>>(std::move(numbers));
  return {path, "I32", {std::ssize(*owner)}, {owner, reinterpret_cast<const std::byte*>(owner->data())}};
}

}  // namespace

bool starts_with_token_line(const std::filesystem::path& path) {
  const MappedFile file = map_file(path, "JSON Lines");
  std::string_view text = text_of(file);
  return nlohmann::json::parse(take_line(text), nullptr, false).contains(kTokensField);
}

TokenArrays read_token_lines(const std::filesystem::path& path, std::vector<std::string>& warnings) {
  const MappedFile file = map_file(path, "JSON Lines");
  std::map<std::string, std::vector<int32_t>> columns;
  std::vector<int64_t> starts = {0};
  std::set<std::string> unused;
  std::string_view text = text_of(file);
  for (int64_t number = 1; !text.empty(); ++number) {
    const std::string_view line = take_line(text);
    if (line.find_first_not_of(" \t\r") == std::string_view::npos) continue;
    const auto fault = [&](const std::string& what) { return InputError("{}:{}: {}", path.string(), number, what); };
    const auto row = nlohmann::json::parse(line, nullptr, false);
    if (!row.is_object()) throw fault(R"(each line must be one JSON object in UTF-8, such as {"input_ids": [5, 7]})");
    if (!row.contains(kTokensField))
      throw fault("it has no input_ids. Make them with the model's tokenizer; docs/transformers.md says how.");
    for (const auto& [key, value] : row.items()) {
      if (key != kTokensField && key != kLabelsField && key != kMaskField) {
        unused.insert(printable(key));
      } else if (!append_numbers(value, columns[key]) || value.empty()) {
        throw fault(key + " must be a list of one or more whole numbers");
      }
    }
    starts.push_back(std::ssize(columns[kTokensField]));
    for (const auto& [key, numbers] : columns) {
      if (std::ssize(numbers) != starts.back()) throw fault(key + " must be on every line, and as long as input_ids");
    }
  }
  if (columns.empty()) throw InputError("{} is empty", path.string());
  if (!unused.empty())
    warnings.push_back(
        fmt::format("{} has keys that are not used: {}", path.string(), join_some({unused.begin(), unused.end()})));
  const auto take = [&](const char* key) {
    return columns.contains(key) ? std::optional(as_array(path, std::move(columns[key]))) : std::nullopt;
  };
  return {as_array(path, std::move(columns[kTokensField])), take(kLabelsField), take(kMaskField), std::move(starts)};
}

}  // namespace soybean
