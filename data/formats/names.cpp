#include "data/formats/names.h"

#include <algorithm>
#include <cctype>
#include <set>

#include "engine/core/text.h"

namespace soybean {

std::vector<std::string> words_in(std::string_view name) {
  std::vector<std::string> words(1);
  const auto at = [&](size_t i) -> unsigned char { return i < name.size() ? name[i] : 0; };
  for (size_t i = 0; i < name.size(); ++i) {
    const bool is_letter = std::isalpha(at(i)) != 0 || at(i) >= 0x80;
    const bool starts_word = std::isupper(at(i)) != 0 && (std::islower(at(i - 1)) != 0 || std::islower(at(i + 1)) != 0);
    if (!is_letter || starts_word) words.emplace_back();
    if (is_letter) words.back() += static_cast<char>(std::tolower(at(i)));
  }
  std::erase(words, "");
  return words;
}

bool is_among(const std::string& word, std::string_view list) {
  return std::ranges::count(split_text(list, ' '), word) > 0;
}

bool has_word_among(std::string_view name, std::string_view list) {
  return std::ranges::any_of(words_in(name), [&](const std::string& word) { return is_among(word, list); });
}

DataSplit split_named(std::string_view name) {
  std::set<DataSplit> splits;
  for (std::string word : words_in(name)) {
    for (const std::string_view ending : {"set", "data", "images"}) {
      if (word.ends_with(ending)) word.resize(word.size() - ending.size());
    }
    if (is_among(word, "train training trainval trn")) splits.insert(DataSplit::Train);
    if (is_among(word, "val valid validate validation dev eval evaluation holdout"))
      splits.insert(DataSplit::Validation);
    if (is_among(word, "test testing pred prediction")) splits.insert(DataSplit::Test);
  }
  if (splits == std::set{DataSplit::Train, DataSplit::Validation}) return DataSplit::Train;
  return splits.size() == 1 ? *splits.begin() : DataSplit::None;
}

}  // namespace soybean
