#include <array>
#include <set>

#include "data/formats/array_data.h"
#include "data/formats/formats.h"
#include "data/formats/idx_file.h"
#include "data/formats/image_list.h"
#include "engine/core/text.h"

namespace soybean {
namespace {

struct IdxPair {
  std::filesystem::path images;
  std::filesystem::path labels;
};

/// Some archives put each file in a folder of its own name, and torchvision keeps each both packed and unpacked.
std::set<std::filesystem::path> idx_candidates(const std::filesystem::path& folder) {
  std::set<std::filesystem::path> files;
  std::set<std::filesystem::path> nested;
  std::error_code ignored;
  for (const std::filesystem::directory_entry& entry : visible_entries(folder)) {
    if (entry.is_regular_file(ignored)) files.insert(entry.path());
    if (!entry.is_directory(ignored) || !is_named_as_idx(entry.path())) continue;
    for (const std::filesystem::directory_entry& inner : visible_entries(entry.path())) nested.insert(inner.path());
  }
  if (!nested.empty() && std::ranges::none_of(files, is_named_as_idx)) files = nested;
  std::erase_if(files, [all = files](const std::filesystem::path& path) {
    return path.extension() == ".gz" && all.contains(path.parent_path() / path.stem());
  });
  return files;
}

/// What comes before the part in a file's name, as "emnist-letters-" does.
std::string idx_set_of(const std::filesystem::path& path) {
  const std::string name = lower_case(path.filename().string());
  return name.substr(0, std::min({name.find("train"), name.find("t10k"), name.find("test"), name.find("val"),
                                  name.find("images"), name.find("labels")}));
}

bool idx_says(const std::filesystem::path& path, const char* word) {
  return lower_case(path.filename().string()).find(word) != std::string::npos;
}

bool is_held_out_idx(const std::filesystem::path& path) {
  return !idx_says(path, "train") && (idx_says(path, "t10k") || idx_says(path, "test") || idx_says(path, "val"));
}

/// The training pair, then the held-out one.
std::array<IdxPair, 2> pair_idx_files(const std::set<std::filesystem::path>& files) {
  std::array<IdxPair, 2> pairs;
  for (const std::filesystem::path& path : files) {
    std::optional<int> rank = idx_rank(path);
    // Reading a file that is named as IDX but does not start so reports what is wrong with it.
    if (!rank && (path.string().ends_with("-ubyte") || path.string().ends_with("-ubyte.gz")))
      rank = std::ssize(read_idx(path).shape);
    if (!rank || *rank < 1 || *rank > 4 || (*rank == 2 && !idx_says(path, "label"))) continue;
    IdxPair& pair = pairs[is_held_out_idx(path) ? 1 : 0];
    std::filesystem::path& place = *rank > 2 ? pair.images : pair.labels;
    // QMNIST ships its labels both plain and with more columns.
    if (!place.empty() && *rank <= 2 && idx_rank(place) != rank && idx_set_of(place) == idx_set_of(path)) continue;
    if (!place.empty()) {
      throw InputError(
          "{} and {} are for the same part of the data; keep one data set in the folder, or give one file of the set "
          "that you want",
          place.string(), path.string());
    }
    place = path;
  }
  return pairs;
}

/// QMNIST has a row for each sample, which starts with its class.
StoredArray first_column(const StoredArray& rows) {
  if (rows.shape.size() < 2 || rows.shape[1] == 0) return rows;
  std::vector<std::byte> bytes;
  for (int64_t row = 0, size = rows.element_bytes(); row < rows.shape[0]; ++row)
    std::copy_n(rows.data.get() + row * rows.shape[1] * size, size, std::back_inserter(bytes));
  StoredArray column{rows.source, rows.type, {rows.shape[0]}};
  column.assign(std::move(bytes), false);
  return column;
}

std::unique_ptr<Dataset> open_idx_pair(const IdxPair& pair, const DataRequest& request) {
  if (pair.images.empty() && pair.labels.empty()) return nullptr;
  if (pair.labels.empty()) throw InputError("{} has no IDX file of labels beside it", pair.images.string());
  if (pair.images.empty()) throw InputError("{} has no IDX file of images beside it", pair.labels.string());
  const StoredArray images = read_idx(pair.images);
  const StoredArray labels = first_column(read_idx(pair.labels));
  if (volume(images.shape) > 0 && images.shape[0] != labels.shape[0]) {
    throw InputError("{} has {} images, but {} has {} labels", images.source, images.shape[0], labels.source,
                     labels.shape[0]);
  }
  return make_array_data(images, labels, request, labels.source);
}

DataParts open_idx_files(const std::set<std::filesystem::path>& files, const DataRequest& request) {
  const std::array<IdxPair, 2> pairs = pair_idx_files(files);
  DataParts parts{open_idx_pair(pairs[0], request), open_idx_pair(pairs[1], request)};
  parts.is_test = !idx_says(pairs[1].images, "val");
  return parts;
}

}  // namespace

std::optional<DataParts> open_idx_folder(const std::filesystem::path& folder, const DataRequest& request) {
  DataParts parts = open_idx_files(idx_candidates(folder), request);
  return parts.train || parts.held_out ? std::optional(std::move(parts)) : std::nullopt;
}

DataParts open_idx_set(const std::filesystem::path& file, const DataRequest& request) {
  std::set<std::filesystem::path> files = idx_candidates(file.has_parent_path() ? file.parent_path() : ".");
  std::erase_if(files, [&](const std::filesystem::path& path) {
    return idx_set_of(path) != idx_set_of(file) || (is_held_out_idx(file) && !is_held_out_idx(path));
  });
  DataParts parts = open_idx_files(files, request);
  if (!parts.train && !parts.held_out) throw InputError("{} is not an IDX file of images or labels", file.string());
  return parts;
}

}  // namespace soybean
