#include "data/formats/names.h"

#include <algorithm>
#include <cctype>
#include <set>

#include "engine/core/text.h"

namespace soybean {

std::vector<std::string> words_in(std::string_view name) {
  std::vector<std::string> words(1);
  unsigned char before = 0;
  for (const unsigned char c : name) {
    const bool is_letter = std::isalpha(c) != 0 || c >= 0x80;
    if (!is_letter || (std::isupper(c) != 0 && std::islower(before) != 0)) words.emplace_back();
    if (is_letter) words.back() += static_cast<char>(std::tolower(c));
    before = c;
  }
  std::erase(words, "");
  return words;
}

bool is_among(const std::string& word, std::string_view list) {
  return std::ranges::count(split_text(list, ' '), word) > 0;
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
  return splits.size() == 1 ? *splits.begin() : DataSplit::None;
}

}  // namespace soybean
