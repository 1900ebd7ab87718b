#pragma once

#include <optional>
#include <string>
#include <vector>

#include "data/formats/csv.h"
#include "engine/core/function_ref.h"

namespace soybean {

/// What each column of a table of labels is for, by its name and its values.
struct TableColumns {
  /// Gives the image that a cell names, or the cell itself if it only looks like one; otherwise nothing.
  using Lookup = FunctionRef<std::optional<std::string>(const std::string&)>;

  /// Takes the line of names out of `rows`, if they have one. `outputs` is how many numbers the model wants for each
  /// sample, or 0 for a class. Throws InputError.
  TableColumns(const std::string& source, std::vector<CsvRow>& rows, int64_t outputs, Lookup lookup);

  /// Empty if the first line is an image's already.
  std::vector<std::string> header;
  size_t image = 0;
  /// The label, or one for each class or output.
  std::vector<size_t> answers;
  std::optional<size_t> split;
  /// Whether that one says only whether a row is for validation, as fastai's is_valid does.
  bool split_is_switch = false;
};

}  // namespace soybean
