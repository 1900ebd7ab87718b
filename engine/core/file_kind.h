#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace soybean {

/// A well-known kind of file, for the message that says why it cannot be used where it was given.
struct FileKind {
  /// "a git-lfs pointer"
  std::string noun;
  /// A sentence on what to do about it, or nothing.
  std::string advice = {};
  bool holds_weights = false;
  /// Whether it is known by so few bytes that a file with no header may start with them by chance.
  bool has_short_mark = false;
};

/// From a file's first few hundred bytes. Nothing for text, and for all that it does not know.
std::optional<FileKind> kind_of_content(std::string_view start, const std::filesystem::path& path = {});
/// The same for a plain file that can be read.
std::optional<FileKind> kind_of_file(const std::filesystem::path& path);

/// Throws InputError if the file is of a known kind, and so not `wanted`, as in "a safetensors file".
void refuse_known_kind(const std::filesystem::path& path, std::string_view wanted);

}  // namespace soybean
