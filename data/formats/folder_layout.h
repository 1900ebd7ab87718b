#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace soybean {

/// What a folder holds, of all that says where images are and what their labels are.
struct FolderLayout {
  /// Throws InputError if it cannot be read.
  explicit FolderLayout(std::filesystem::path folder);

  /// Whether all its images lie in it, or in folders whose names say only "images" or a split.
  bool lacks_classes(int depth = 4) const;
  /// The one folder that holds all the others, as unpacking an archive leaves it, unless that is a `known` class.
  std::optional<std::filesystem::path> wrapped(const std::vector<std::string>& known) const;

  struct Splits {
    /// Empty if there is none.
    std::filesystem::path train;
    /// Those for validation before those for testing.
    std::vector<std::filesystem::path> held_out;
    /// Any other folders with images, but for more that are for testing.
    std::vector<std::filesystem::path> left_out = {};
  };
  /// Nothing if its folders are not splits. Throws InputError where some are, and the others cannot be told.
  std::optional<Splits> splits() const;

  /// The sub-folders that are classes, with or without images. It adds a warning for each sign that they may not be.
  std::vector<std::filesystem::path> class_folders(std::vector<std::string>& warnings) const;

  std::filesystem::path path;
  /// Those that have images at some depth.
  std::vector<std::filesystem::path> folders;
  /// Files that may list labels.
  std::vector<std::filesystem::path> tables;
};

/// A folder's name as that of a class.
std::string class_name(const std::filesystem::path& folder);

}  // namespace soybean
