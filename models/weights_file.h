#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "data/safetensors.h"

namespace soybean {

/// Weights as hubs store them: a safetensors file, the index of several shards, or a folder with either.
class WeightsFile {
 public:
  struct Entry {
    /// As the file has it.
    std::string name;
    std::string dtype;
    Shape shape;
    size_t shard = 0;
  };

  /// Throws InputError, also for one shard of several.
  explicit WeightsFile(std::filesystem::path path);

  /// The file of weights that a folder has under a usual name, if any.
  static std::optional<std::filesystem::path> find_in(const std::filesystem::path& folder);

  const std::string& path() const { return path_; }
  /// By `plain_key` of their names.
  const std::map<std::string, Entry>& entries() const { return entries_; }
  HostTensor read(const Entry& entry) const { return shards_[entry.shard].read(entry.name); }
  /// Whether two entries of floating-point numbers have the same shape and values.
  bool are_equal(const Entry& a, const Entry& b) const;
  /// The value of an I64 scalar, or 0 if it has none of that name.
  int64_t count_of(const std::string& name) const;
  /// The one that has the metadata.
  const SafetensorsFile& first() const { return shards_.front(); }

  /// A tensor's name in Unicode's form NFC, without what torch.compile adds at any depth.
  static std::string plain_key(const std::string& name);

 private:
  std::string path_;
  std::vector<SafetensorsFile> shards_;
  std::map<std::string, Entry> entries_;
};

}  // namespace soybean
