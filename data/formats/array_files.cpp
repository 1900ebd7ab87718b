#include "data/formats/array_data.h"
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

ArrayRole role_of(const std::string& name) {
  const std::vector<std::string> words = words_in(name);
  const auto says = [&](std::string_view list) {
    return std::ranges::any_of(words, [&](const std::string& word) { return is_among(word, list); });
  };
  if (says("names")) return ArrayRole::None;
  // np.savez numbers the arrays that it is given without names.
  return name == "arr_1" || says(kLabelWords)    ? ArrayRole::Labels
         : name == "arr_0" || says(kSampleWords) ? ArrayRole::Samples
                                                 : ArrayRole::None;
}

/// The one array for a role in a split. Where a name has no split, it is for training.
std::optional<StoredArray> pick_array(const StoredArrays& arrays, ArrayRole role, DataSplit split) {
  const std::string plain = role == ArrayRole::Samples ? "x" : "y";
  if (split == DataSplit::Train && arrays.contains(plain)) return arrays.at(plain);
  std::optional<StoredArray> found;
  for (const auto& [name, array] : arrays) {
    if (role_of(name) != role || std::max(split_named(name), DataSplit::Train) != split) continue;
    if (found)
      throw InputError("{} and {} are for the same part of the data; keep one, or name it {}", found->source,
                       array.source, plain);
    found = array;
  }
  return found;
}

DataParts open_arrays(const StoredArrays& arrays, const std::string& source, const DataRequest& request) {
  const auto missing = [&](const char* name) {
    return InputError("{} has no tensor '{}'; data needs x (the samples) and y (their labels)", source, name);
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

DataParts open_npy(const std::filesystem::path& path, const DataRequest& request) {
  StoredArrays arrays = {{"x", read_npy(path)}};
  if (request.answers == DataRequest::Answers::None) return open_arrays(arrays, path, request);
  for (const auto& [name, file] : npy_files(path.parent_path())) {
    if (role_of(name) == ArrayRole::Labels && name != path.stem() &&
        split_named(name) == split_named(path.stem().string()))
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
  if (kind == "an archive of NumPy arrays")
    return open_arrays(read_npz(path, [](const std::string& name) { return role_of(name) != ArrayRole::None; }), path,
                       request);
  if (kind != "a safetensors file") refuse_known_kind(path, "data that can be read");
  const auto file = std::make_shared<SafetensorsFile>(path);
  StoredArrays arrays;
  for (const auto& [name, entry] : file->entries())
    arrays[name] = {fmt::format("{}: {}", file->path(), name), entry.dtype, entry.shape, {file, entry.data}};
  return open_arrays(arrays, path, request);
}

std::optional<DataParts> open_array_folder(const std::filesystem::path& folder, const DataRequest& request) {
  const std::map<std::string, std::filesystem::path> files = npy_files(folder);
  const auto has = [&](ArrayRole role) {
    return std::ranges::any_of(files, [&](const auto& file) { return role_of(file.first) == role; });
  };
  if (!has(ArrayRole::Samples) || !has(ArrayRole::Labels)) return std::nullopt;
  StoredArrays arrays;
  for (const auto& [name, file] : files) arrays[name] = read_npy(file);
  return open_arrays(arrays, folder, request);
}

}  // namespace soybean
