#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

namespace soybean {

/// One of our file readers, for the property tests and the fuzzers. Run those from the repository's root.
struct FileReader {
  std::string name;
  /// Files that it accepts.
  std::function<std::vector<std::string>()> seeds;
  /// Reads the file, which is alone in its folder, and uses what it got. Whatever its content, this must return or
  /// throw InputError.
  std::function<void(const std::filesystem::path&)> read;
  std::string file_name = "file";

  /// Whether it accepts a file with this content.
  bool accepts(std::string_view content) const;
};

const std::vector<FileReader>& file_readers();

}  // namespace soybean
