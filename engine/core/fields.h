#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "engine/core/error.h"
#include "engine/core/yaml.h"

namespace soybean {

/// The values that a number may have, both ends included.
struct Bounds {
  double least = -std::numeric_limits<double>::infinity();
  double most = std::numeric_limits<double>::infinity();
};

/// Reads a map of settings by type. Every error is an InputError that gives the file and line, the owner ("conv
/// 'conv3'"), what was found and what would do. A getter without a fallback requires its key. The map must outlive it.
class Fields {
 public:
  /// A null `map` reads as an empty one.
  Fields(const YamlNode* map, std::string owner);

  /// Refuses any other key, suggesting the nearest.
  void allow(const std::vector<std::string>& keys) const;

  /// Refuses a `version` other than this one. A file may leave it out.
  void require_version(int version) const;

  /// The key's value; null where the key is absent or has no value.
  const YamlNode* find(std::string_view key) const;
  const YamlNode& require(std::string_view key) const;

  int64_t integer(std::string_view key, Bounds bounds, std::optional<int64_t> fallback = {}) const;
  double real(std::string_view key, Bounds bounds, std::optional<double> fallback = {}) const;
  bool boolean(std::string_view key, bool fallback) const;
  std::string text(std::string_view key, std::optional<std::string> fallback = {}) const;
  /// One of `words`, in any letter case.
  std::string choice(std::string_view key, const std::vector<std::string>& words,
                     std::optional<std::string> fallback = {}) const;

  /// These read a list, where one value stands for a list of it. The list is empty where the key is absent.
  std::vector<const YamlNode*> list(std::string_view key) const;
  std::vector<int64_t> integers(std::string_view key, Bounds bounds) const;
  std::vector<double> reals(std::string_view key, Bounds bounds) const;
  std::vector<std::string> texts(std::string_view key) const;

  /// "net.yaml:7: conv 'conv3': 'kernel' must be <wanted>, not '0'"
  InputError refuse(std::string_view key, std::string_view wanted) const;

 private:
  InputError refuse(std::string_view key, const YamlNode& value, std::string_view wanted) const;
  int64_t to_integer(std::string_view key, const YamlNode& value, Bounds bounds) const;
  double to_real(std::string_view key, const YamlNode& value, Bounds bounds) const;
  std::string to_text(std::string_view key, const YamlNode& value) const;
  std::string to_choice(std::string_view key, const YamlNode& value, const std::vector<std::string>& words) const;

  const YamlNode* map_;
  std::string owner_;
};

}  // namespace soybean
