#include "data/formats/token_lines.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>
#include <string_view>

#include <nlohmann/json.hpp>

#include "engine/core/error.h"
#include "engine/core/file.h"
#include "engine/core/text.h"

namespace soybean {
namespace {

std::string_view take_line(std::string_view& text) {
  const std::string_view line = text.substr(0, text.find('\n'));
  text.remove_prefix(std::min(line.size() + 1, text.size()));
  return line;
}

/// Appends a list of whole numbers, and throws InputError if the value is no such list.
void append_numbers(const std::string& key, const nlohmann::json& list, std::vector<int32_t>& numbers) {
  if (!list.is_array()) throw InputError("{} must be a list of whole numbers, and is a {}", key, list.type_name());
  if (list.empty()) throw InputError("{} is empty. Leave out the rows of blank texts.", key);
  for (const nlohmann::json& item : list) {
    // A mask may be of true and false.
    const bool is_flag = item.is_boolean() && key == kMaskField;
    const double value = is_flag ? (item.get<bool>() ? 1 : 0) : item.is_number() ? item.get<double>() : NAN;
    if (value != std::floor(value) || std::abs(value) > std::numeric_limits<int32_t>::max())
      throw InputError("{} must be a list of whole numbers, and has {}", key,
                       item.is_structured() ? "a nested value" : printable(item.dump()));
    numbers.push_back(static_cast<int32_t>(value));
  }
}

nlohmann::json parse_row(std::string_view line) {
  constexpr const char* kWanted = R"(each line must be one JSON object in UTF-8, such as {"input_ids": [5, 7]})";
  nlohmann::json row;
  try {
    row = nlohmann::json::parse(line);
  } catch (const nlohmann::json::parse_error& error) {
    constexpr size_t kShown = 16;
    throw InputError("{}; at column {}, '{}' is not JSON", kWanted, error.byte,
                     printable(line.substr(error.byte - std::min(error.byte, kShown), 2 * kShown)));
  } catch (const nlohmann::json::out_of_range&) {
    throw InputError("it has a number that is too large");
  }
  if (!row.is_object()) throw InputError("{}", kWanted);
  if (!row.contains(kTokensField))
    throw InputError("it has no input_ids. Make them with the model's tokenizer; docs/transformers.md says how.");
  return row;
}

StoredArray as_array(const std::filesystem::path& path, std::vector<int32_t> numbers) {
  const auto owner = std::make_shared<std::vector<int32_t>>(std::move(numbers));
  return {path, "I32", {std::ssize(*owner)}, {owner, reinterpret_cast<const std::byte*>(owner->data())}};
}

}  // namespace

bool starts_with_token_line(const std::filesystem::path& path) {
  const MappedFile file = map_file(path, "JSON Lines");
  std::string_view text = file.text();
  return nlohmann::json::parse(take_line(text), nullptr, false).contains(kTokensField);
}

TokenArrays read_token_lines(const std::filesystem::path& path, std::vector<std::string>& warnings) {
  const MappedFile file = map_file(path, "JSON Lines");
  std::map<std::string, std::vector<int32_t>> columns;
  std::vector<int64_t> starts = {0};
  std::set<std::string> unused;
  std::string_view text = file.text();
  for (int64_t number = 1; !text.empty(); ++number) {
    const std::string_view line = take_line(text);
    if (line.find_first_not_of(" \t\r") == std::string_view::npos) continue;
    try {
      const nlohmann::json row = parse_row(line);
      for (const auto& [key, value] : row.items()) {
        if (key == kTokensField || key == kLabelsField || key == kMaskField) {
          append_numbers(key, value, columns[key]);
        } else {
          unused.insert(printable(key));
        }
      }
      starts.push_back(std::ssize(columns[kTokensField]));
      for (const auto& [key, numbers] : columns) {
        if (std::ssize(numbers) != starts.back())
          throw InputError("{} must be on every line, and as long as input_ids", key);
      }
    } catch (const InputError& error) {
      throw InputError("{}:{}: {}", path.string(), number, error.what());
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
