#include "data/formats/array_data.h"
#include "data/formats/folder_layout.h"
#include "data/formats/formats.h"
#include "data/formats/image_list.h"
#include "data/formats/names.h"
#include "data/safetensors.h"
#include "engine/core/file.h"
#include "engine/core/file_kind.h"
#include "engine/core/text.h"

namespace soybean {
namespace {

enum class ArrayRole { None, Samples, Labels };

constexpr std::string_view kSampleWords = "x data image images img imgs input inputs features samples";
constexpr std::string_view kLabelWords = "y label labels target targets";

/// With "xtrain" as "x train".
std::string spaced(const std::string& name) {
  const bool is_joined = name.find_first_of("xXyY") == 0 && split_named(name) == DataSplit::None &&
                         split_named(name.substr(1)) != DataSplit::None;
  return is_joined ? name.substr(0, 1) + " " + name.substr(1) : name;
}

/// Where a name has none, it is for training.
DataSplit split_of_array(const std::string& name) { return std::max(split_named(spaced(name)), DataSplit::Train); }

ArrayRole role_of(const std::string& name) {
  const auto says = [&](std::string_view list) { return has_word_among(spaced(name), list); };
  if (says("names")) return ArrayRole::None;
  // np.savez numbers the arrays that it is given without names.
  return name.ends_with("arr_1") || says(kLabelWords)    ? ArrayRole::Labels
         : name.ends_with("arr_0") || says(kSampleWords) ? ArrayRole::Samples
                                                         : ArrayRole::None;
}

/// The one array for a role in a split.
std::optional<StoredArray> pick_array(const StoredArrays& arrays, ArrayRole role, DataSplit split) {
  const std::string plain = role == ArrayRole::Samples ? "x" : "y";
  if (split == DataSplit::Train && arrays.contains(plain)) return arrays.at(plain);
  std::optional<StoredArray> found;
  for (const auto& [name, array] : arrays) {
    if (role_of(name) != role || split_of_array(name) != split) continue;
    if (found)
      throw InputError("{} and {} are for the same part of the data; keep one, or name it {}", found->source,
                       array.source, plain);
    found = array;
  }
  return found;
}

/// `unread` names those of the source's arrays that have no role.
DataParts open_arrays(const StoredArrays& arrays, const std::string& source, const DataRequest& request,
                      std::vector<std::string> unread = {}) {
  std::vector<std::string> names = std::move(unread);
  for (const auto& [name, array] : arrays) names.push_back(name);
  const auto missing = [&](const char* name) {
    return InputError("{} has no tensor '{}'; data needs x (the samples) and y (their labels), and it has {}", source,
                      name, names.empty() ? "none" : join_some(names));
  };
  const auto open = [&](DataSplit split) -> std::unique_ptr<Dataset> {
    const std::optional<StoredArray> x = pick_array(arrays, ArrayRole::Samples, split);
    const std::optional<StoredArray> y = pick_array(arrays, ArrayRole::Labels, split);
    if (x && (y || request.answers == DataRequest::Answers::None)) return make_array_data(*x, y, request, source);
    if (x && split == DataSplit::Train) throw missing("y");
    return nullptr;
  };
  DataParts parts{open(DataSplit::Train), open(DataSplit::Validation)};
  parts.is_test = !parts.held_out;
  if (parts.is_test) parts.held_out = open(DataSplit::Test);
  if (!parts.train && !parts.held_out) throw missing("x");
  std::erase_if(names, [](const std::string& name) {
    return split_of_array(name) == DataSplit::Train && !matches_pattern("arr_[2-9]", name);
  });
  if (!parts.held_out && !names.empty())
    parts.warnings.push_back(
        fmt::format("{} has {}, which are not scored: held-out samples need labels, named as x_val and y_val are",
                    source, join_some(names)));
  return parts;
}

/// By their names without ".npy".
std::map<std::string, std::filesystem::path> npy_files(const std::filesystem::path& folder) {
  std::map<std::string, std::filesystem::path> files;
  for (const std::filesystem::directory_entry& entry : visible_entries(folder.empty() ? "." : folder)) {
    if (has_extension(entry.path(), ".npy") && role_of(entry.path().stem()) != ArrayRole::None)
      files[entry.path().stem()] = entry.path();
  }
  return files;
}

std::string digits_in(std::string name) {
  std::erase_if(name, [](char c) { return c < '0' || c > '9'; });
  return name;
}

/// Those that have a role, each under `prefix` and its name. The others' names go into `unread`.
StoredArrays read_useful_arrays(const std::filesystem::path& npz, const std::string& prefix,
                                std::vector<std::string>& unread) {
  const auto is_useful = [&](const std::string& name) {
    if (role_of(prefix + name) == ArrayRole::None) unread.push_back(prefix + name);
    return role_of(prefix + name) != ArrayRole::None;
  };
  StoredArrays arrays;
  for (const auto& [name, array] : read_npz(npz, is_useful)) arrays[prefix + name] = array;
  return arrays;
}

DataParts open_npy(const std::filesystem::path& path, const DataRequest& request) {
  StoredArrays arrays = {{"x", read_npy(path)}};
  if (request.answers == DataRequest::Answers::None) return open_arrays(arrays, path, request);
  for (const auto& [name, file] : npy_files(path.parent_path())) {
    const bool is_same_part = digits_in(name).empty() || digits_in(name) == digits_in(path.stem());
    if (role_of(name) == ArrayRole::Labels && name != path.stem() && is_same_part &&
        split_of_array(name) == split_of_array(path.stem()))
      arrays["labels " + std::to_string(arrays.size())] = read_npy(file);
  }
  if (arrays.size() == 1)
    throw InputError(
        "{} has no labels beside it. Give the samples, and name the two files alike, as x_train.npy and y_train.npy.",
        path.string());
  return open_arrays(arrays, path, request);
}

}  // namespace

DataParts open_array_file(const std::filesystem::path& path, const DataRequest& request) {
  const std::string kind = kind_of_file(path).value_or(FileKind()).noun;
  if (kind == "a NumPy array") return open_npy(path, request);
  if (kind == "an archive of NumPy arrays") {
    std::vector<std::string> unread;
    const StoredArrays arrays = read_useful_arrays(path, "", unread);
    return open_arrays(arrays, path, request, unread);
  }
  return open_arrays(read_arrays(path), path, request);
}

StoredArrays read_arrays(const std::filesystem::path& path) {
  const std::string kind = kind_of_file(path).value_or(FileKind()).noun;
  if (kind == "an archive of NumPy arrays") return read_npz(path, [](const std::string& /*name*/) { return true; });
  if (kind != "a safetensors file") refuse_known_kind(path, "data that can be read");
  const auto file = std::make_shared<SafetensorsFile>(path);
  StoredArrays arrays;
  for (const auto& [name, entry] : file->entries())
    arrays[name] = {fmt::format("{}: {}", file->path(), name), entry.dtype, entry.shape, {file, entry.data}};
  return arrays;
}

std::optional<DataParts> open_array_folder(const std::filesystem::path& folder, const DataRequest& request) {
  if (!FolderLayout(folder).folders.empty()) return std::nullopt;
  StoredArrays arrays;
  std::vector<std::string> unread;
  // Each split may have a folder, and each array an archive.
  std::vector<std::filesystem::path> folders = visible_folders(folder);
  std::erase_if(folders, [](const std::filesystem::path& inner) {
    return split_named(inner.filename().string()) == DataSplit::None;
  });
  folders.push_back(folder);
  for (const std::filesystem::path& inner : folders) {
    const std::string prefix = inner == folder ? "" : inner.filename().string() + "/";
    for (const auto& [name, file] : npy_files(inner)) arrays[prefix + name] = read_npy(file);
    for (const std::filesystem::directory_entry& entry : visible_entries(inner)) {
      if (has_extension(entry.path(), ".npz"))
        arrays.merge(read_useful_arrays(entry.path(), prefix + entry.path().stem().string() + "/", unread));
    }
  }
  const auto has = [&](ArrayRole role) {
    return std::ranges::any_of(arrays, [&](const auto& array) { return role_of(array.first) == role; });
  };
  if (!has(ArrayRole::Samples) || !has(ArrayRole::Labels)) return std::nullopt;
  return open_arrays(arrays, folder, request, unread);
}

}  // namespace soybean
