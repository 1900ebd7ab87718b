#pragma once

#include <filesystem>

#include "data/formats/token_rows.h"

namespace soybean {

/// Whether a file's first line is a JSON object with `input_ids`.
bool starts_with_token_line(const std::filesystem::path& path);

/// JSON Lines: an object for each row, with `input_ids` and perhaps `labels` and `attention_mask`. Rows may differ in
/// length. Other keys get a warning. Throws InputError, naming the line.
TokenArrays read_token_lines(const std::filesystem::path& path, std::vector<std::string>& warnings);

}  // namespace soybean
