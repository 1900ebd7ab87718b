#pragma once

#include <memory>
#include <string>
#include <vector>

#include "data/dataset.h"

namespace soybean {

// What the data of a language model calls the fields of a row. Its labels are shifted already: each is the next token.
inline constexpr const char* kTokensField = "input_ids";
inline constexpr const char* kMaskField = "attention_mask";
inline constexpr const char* kLabelsField = "labels";

/// An input of a model beside its samples, which Dataset::read_field gives.
struct Field {
  std::string name;
  /// The shape of one sample's values.
  Shape shape;
  bool is_whole = false;
  /// For whole numbers that are indices, one more than the largest allowed; otherwise 0.
  int64_t limit = 0;
};

/// `data` with random values for `fields`: Gaussian for real numbers, and uniform for indices. Other whole numbers are
/// ones, as in a mask that hides nothing.
std::unique_ptr<Dataset> with_random_fields(std::unique_ptr<Dataset> data, std::vector<Field> fields, uint64_t seed);

}  // namespace soybean
