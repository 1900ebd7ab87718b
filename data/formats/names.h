#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace soybean {

// What the names of folders, files, arrays and columns say.

/// In lower case, parted wherever letters end or a capital starts a word: "MRITrain_2" has "mri" and "train".
std::vector<std::string> words_in(std::string_view name);

/// Whether `word` is in a list such as "x images".
bool is_among(const std::string& word, std::string_view list);

/// Whether any of a name's words is in such a list.
bool has_word_among(std::string_view name, std::string_view list);

enum class DataSplit { None, Train, Validation, Test };

/// None unless its words name exactly one. "train_val" is for training.
DataSplit split_named(std::string_view name);

}  // namespace soybean
