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
  /// For rows of unequal length, which lie end to end: where each starts, and then where the last ends.
  std::vector<int64_t> starts = {};

  int64_t rows() const { return starts.empty() ? ids.shape[0] : std::ssize(starts) - 1; }
  /// The elements of a row.
  Range row(int64_t i) const {
    return starts.empty() ? Range{i * ids.shape[1], (i + 1) * ids.shape[1]} : Range{starts[i], starts[i + 1]};
  }
};

/// The rows of all shards, in order. It checks every token and label, and raises the parts' `row_length` and sets their
/// `is_padded` as these rows need. Throws InputError, naming the row.
std::unique_ptr<Dataset> make_token_rows(std::vector<TokenArrays> shards, const DataRequest::Tokens& request,
                                         DataParts& parts);

}  // namespace soybean
