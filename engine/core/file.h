#pragma once

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

namespace soybean {

/// The whole of a small file. Throws InputError if it cannot be read or is larger than `limit` bytes.
std::string read_text_file(const std::filesystem::path& path, size_t limit);

/// Throws InputError unless a file can be made at `path`, so that slow work need not be done to find out.
void check_can_write(const std::filesystem::path& path);

/// As `check_can_write`, and also throws InputError if a file there lacks `mark`, and so is not of the kind `noun`.
void check_can_replace(const std::filesystem::path& path, std::string_view mark, std::string_view noun);

/// A file that appears whole or not at all: it is written under another name, and `commit` moves it into place.
/// Throws RunError where the system refuses.
class AtomicFile {
 public:
  explicit AtomicFile(std::filesystem::path path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(const void* data, size_t bytes);
  /// Replaces bytes that were written.
  void patch(int64_t offset, std::string_view bytes);
  /// Once it returns, the file outlasts a loss of power.
  void commit();

 private:
  [[noreturn]] void fail() const;

  std::filesystem::path path_;
  std::filesystem::path partial_;
  std::FILE* file_;
};

/// Makes what was written to a file, or the names in a folder, outlast a loss of power, where the file system can.
void sync_to_disk(const std::filesystem::path& path);

/// Writes `text` through an AtomicFile.
void write_text_file(const std::filesystem::path& path, std::string_view text);

/// Whether a file's extension, in any case, is one of those in a list such as ".jpg .png".
bool has_extension(const std::filesystem::path& path, std::string_view extensions);

/// A whole file in memory, for as long as a copy of `data` lasts.
struct MappedFile {
  std::shared_ptr<const std::byte> data;
  size_t bytes = 0;

  std::string_view text() const { return {reinterpret_cast<const char*>(data.get()), bytes}; }
};
/// Throws InputError if it cannot be read, or is not a plain file and so not `wanted`, as in "a safetensors file".
MappedFile map_file(const std::filesystem::path& path, std::string_view wanted);

/// The system's words for the current errno.
std::string last_system_error();

/// Copies a file, whole or not at all, making any folders. Throws RunError where the system refuses.
void copy_whole_file(const std::filesystem::path& from, const std::filesystem::path& to);

}  // namespace soybean
