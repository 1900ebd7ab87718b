#pragma once

#include <optional>

#include "data/formats/array.h"
#include "data/open_data.h"

namespace soybean {

/// Rows of tokens, with any labels and mask in the same shape, as transformers takes them.
struct TokenArrays {
  StoredArray ids;
  std::optional<StoredArray> labels = {};
  std::optional<StoredArray> mask = {};
};

/// Checks every token and label, and raises the parts' `row_length` and sets their `is_padded` as these rows need.
/// Throws InputError, naming the row.
std::unique_ptr<Dataset> make_token_rows(TokenArrays arrays, const DataRequest::Tokens& request, DataParts& parts);

}  // namespace soybean
