#include "models/weights_file.h"

#include <cstring>
#include <nlohmann/json.hpp>
#include <set>

#include "data/formats/array.h"
#include "engine/core/error.h"
#include "engine/core/file.h"
#include "engine/core/file_kind.h"
#include "engine/core/text.h"

namespace soybean {
namespace {

constexpr size_t kMaxIndexBytes = size_t{64} << 20U;

std::set<std::filesystem::path> shards_in_index(const std::filesystem::path& index) {
  refuse_known_kind(index, "an index of shards");
  const auto flat = [](int depth, auto /*event*/, auto& /*value*/) { return depth <= 2; };
  const auto content = nlohmann::json::parse(read_text_file(index, kMaxIndexBytes), flat, false);
  std::set<std::filesystem::path> shards;
  for (const nlohmann::json& name : content.contains("weight_map") ? content["weight_map"] : nlohmann::json()) {
    const std::filesystem::path shard = name.is_string() ? name.get<std::string>() : "";
    if (shard.empty() || shard.has_parent_path())
      throw InputError("{}: a shard must be a file beside it, not {}", index.string(), name.dump());
    shards.insert(index.parent_path() / shard);
  }
  if (shards.empty())
    throw InputError("{} is not an index of shards, which is JSON with a 'weight_map'; give a safetensors file",
                     index.string());
  return shards;
}

void refuse_lone_shard(const std::filesystem::path& path) {
  if (!matches_pattern("*-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9].safetensors",
                       path.filename().string()))
    return;
  const std::string stem = path.stem();
  const int64_t shards = parse_integer(stem.substr(stem.size() - 5)).value_or(0);
  if (shards < 2) return;
  throw InputError("{} is one shard of {}. Give their index, {}.safetensors.index.json, or their folder.",
                   path.string(), shards, stem.substr(0, stem.size() - 15));
}

}  // namespace

std::optional<std::filesystem::path> WeightsFile::find_in(const std::filesystem::path& folder) {
  for (const char* name : {"model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"}) {
    // A link that leads nowhere, as in a hub's cache, is a fault to report.
    if (std::error_code ignored; exists(symlink_status(folder / name, ignored))) return folder / name;
  }
  return std::nullopt;
}

WeightsFile::WeightsFile(std::filesystem::path path) {
  if (std::error_code ignored; is_directory(path, ignored)) {
    const std::optional<std::filesystem::path> found = find_in(path);
    if (!found) throw InputError("{} is a folder with no model.safetensors; give a safetensors file", path.string());
    path = *found;
  }
  path_ = path;
  const bool is_index = path.extension() == ".json";
  for (const std::filesystem::path& shard : is_index ? shards_in_index(path) : std::set{path}) {
    for (const auto& [name, entry] : shards_.emplace_back(shard).entries()) {
      const auto [other, is_new] =
          entries_.try_emplace(plain_key(name), Entry{name, entry.dtype, entry.shape, shards_.size() - 1});
      if (!is_new)
        throw InputError("{} has '{}' and '{}', which name one tensor; remove one", path_, other->second.name, name);
    }
  }
  if (!is_index) refuse_lone_shard(path);
}

bool WeightsFile::are_equal(const Entry& a, const Entry& b) const {
  if (a.shape != b.shape || !SafetensorsFile::is_real(a.dtype) || !SafetensorsFile::is_real(b.dtype)) return false;
  const auto stored = [&](const Entry& entry) {
    return StoredArray{entry.name,
                       entry.dtype,
                       entry.shape,
                       {std::shared_ptr<void>(), shards_[entry.shard].entries().at(entry.name).data}};
  };
  const std::array arrays = {stored(a), stored(b)};
  // In pieces, since a table may take gigabytes, and two that differ nearly always do so at once.
  std::array<std::vector<float>, 2> pieces;
  for (int64_t first = 0, count = volume(a.shape); first < count; first += std::ssize(pieces[0])) {
    for (const size_t i : {0, 1}) {
      pieces[i].resize(std::min<int64_t>(count - first, 1 << 14));
      arrays[i].read(first, pieces[i]);
    }
    if (pieces[0] != pieces[1]) return false;
  }
  return true;
}

int64_t WeightsFile::count_of(const std::string& name) const {
  const auto found = entries_.find(name);
  int64_t count = 0;
  if (found != entries_.end() && found->second.dtype == "I64" && found->second.shape.empty())
    std::memcpy(&count, shards_[found->second.shard].entries().at(found->second.name).data, sizeof count);
  return count;
}

std::string WeightsFile::plain_key(const std::string& name) {
  std::vector<std::string> parts = split_text(composed(name), '.');
  std::erase(parts, "_orig_mod");
  return fmt::to_string(fmt::join(parts, "."));
}

}  // namespace soybean
