#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "data/formats/names.h"

namespace soybean {

/// Finds the images that a table names: by a path from its folder, or by the end of a path below that, with or without
/// the extension.
class ImageFinder {
 public:
  explicit ImageFinder(std::filesystem::path folder) : folder_(std::move(folder)) {}

  /// Of several that fit, it takes the one in a folder of `split`, or with None of training. Throws InputError if that
  /// leaves a choice.
  std::optional<std::string> find(std::string name, DataSplit split);

 private:
  std::filesystem::path folder_;
  /// Each image's path from the folder, by its name with no extension. It is made when it is first needed.
  std::optional<std::multimap<std::string, std::filesystem::path>> by_stem_;
};

}  // namespace soybean
