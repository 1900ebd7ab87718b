#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/core/function_ref.h"
#include "engine/core/host_tensor.h"

namespace soybean {

using Metadata = std::map<std::string, std::string>;

/// A safetensors file, mapped into memory. Its whole header is checked on opening, with InputError for any fault.
class SafetensorsFile {
 public:
  struct Entry {
    std::string dtype;
    Shape shape;
    /// The elements, which may be unaligned.
    const std::byte* data = nullptr;
  };

  explicit SafetensorsFile(const std::filesystem::path& path);

  const std::string& path() const { return path_; }
  const std::map<std::string, Entry>& entries() const { return entries_; }
  const Metadata& metadata() const { return metadata_; }
  /// The metadata `key` as a JSON list of strings; empty if there is none. Throws InputError if it is something else.
  std::vector<std::string> names(const std::string& key) const;
  /// Whether the file has a checksum, and its bytes give it.
  bool checksum_holds() const;

  /// Whether `read` can convert this type: F32, F16, BF16 and F64.
  static bool is_real(const std::string& dtype);
  HostTensor read(const std::string& name) const;
  /// A tensor as it is stored, for as long as the file is open. Throws InputError if there is none of that name, or it
  /// is not F32, BF16, I32 or U8.
  TensorView view(const std::string& name) const;

 private:
  void read_header();

  std::string path_;
  std::shared_ptr<const std::byte> mapping_;
  size_t file_bytes_ = 0;
  std::map<std::string, Entry> entries_;
  Metadata metadata_;
};

/// A list of names as the JSON that `SafetensorsFile::names` reads, and back.
std::string format_names(const std::vector<std::string>& names);
std::optional<std::vector<std::string>> parse_names(const std::string& text);

/// A tensor of any of the format's types, which is written as it is.
struct RawTensor {
  std::string dtype;
  Shape shape;
  std::string bytes;
};

struct SafetensorsContents {
  /// The shapes of the tensors that are stored as `type`.
  std::map<std::string, Shape> shapes;
  /// I64 scalars.
  std::map<std::string, int64_t> counters = {};
  Metadata metadata = {};
  /// Adds the metadata `checksum`: the file's CRC-32 in hexadecimal, taken with those eight digits as zeros.
  bool checksum = false;
  /// Float32 or BFloat16.
  ElementType type = ElementType::Float32;
  std::map<std::string, RawTensor> raw = {};
};

/// Writes a file whole or not at all, holding one tensor at a time: `read(name)` gives each of the shapes in turn.
/// `before_commit` is called when all is written, and keeps the file from appearing if it throws.
void write_safetensors(
    const std::filesystem::path& path, const SafetensorsContents& contents,
    FunctionRef<HostTensor(const std::string&)> read, FunctionRef<void()> before_commit = [] {});

}  // namespace soybean
