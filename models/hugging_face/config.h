#pragma once

#include <set>
#include <string>
#include <vector>

#include "engine/core/fields.h"
#include "models/architecture.h"

namespace soybean {

/// Reads the keys of a config.json, and remembers what it was asked. Its calls throw InputError. The map must outlive
/// it.
class TransformerConfig {
 public:
  explicit TransformerConfig(const YamlNode& map) : map_(map), fields_(&map, "the config") {}

  int64_t count(const std::string& key, int64_t fallback, double most = 1 << 24);
  double real(const std::string& key, Bounds bounds, double fallback);
  double chance(const std::string& key, double fallback) { return real(key, {0, 1}, fallback); }
  bool flag(const std::string& key, bool fallback);
  std::string choice(const std::string& key, const std::vector<std::string>& words,
                     std::optional<std::string> fallback = {});

  /// One number, or a height and a width.
  Shape pair(const std::string& key, int64_t fallback);

  /// By the names that transformers gives them.
  std::function<Tensor(Tensor)> activation(const std::string& key, const std::string& fallback);

  /// A key that the caller reads itself, and `describe`s; null if it has no value.
  const YamlNode* take(const std::string& key);
  void describe(const std::string& key, const std::string& value) { words_.push_back(key + " " + value); }

  /// Throws unless `architectures` is absent or starts with one of these.
  void require_architecture(const std::vector<std::string>& names);

  InputError refuse(const std::string& key, const std::string& wanted) const { return fields_.refuse(key, wanted); }

  /// Once all is read: refuses the keys that are known to change a model's arithmetic, and any unknown one among those
  /// that were `typed`. Returns the other unknown ones.
  std::vector<std::string> check_rest(const YamlNode* typed) const;

  const std::vector<std::string>& words() const { return words_; }

 private:
  template <typename T>
  T noted(const std::string& key, T value);

  const YamlNode& map_;
  Fields fields_;
  std::set<std::string> read_;
  std::vector<std::string> words_;
};

}  // namespace soybean
