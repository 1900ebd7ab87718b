#include <array>
#include <set>

#include "data/formats/idx_file.h"
#include "data/formats/pixel_data.h"
#include "data/open_data.h"
#include "engine/core/error.h"
#include "engine/core/text.h"

namespace soybean {
namespace {

std::unique_ptr<Dataset> make_idx_data(IdxFile images, IdxFile labels, const DataRequest& request) {
  if (images.bytes.empty())
    throw InputError("{} has shape {}, which is empty", images.path.string(), to_string(images.shape));
  if (images.shape[0] != labels.shape[0]) {
    throw InputError("{} has {} images, but {} has {} labels", images.path.string(), images.shape[0],
                     labels.path.string(), labels.shape[0]);
  }
  return make_pixel_data(
      {images.path, labels.path, images.shape[1], images.shape[2], 1, std::move(images.bytes), std::move(labels.bytes)},
      request);
}

struct IdxPair {
  std::filesystem::path images;
  std::filesystem::path labels;
};

/// The training pair, then the held-out one.
std::array<IdxPair, 2> find_idx_files(const std::filesystem::path& folder) {
  std::error_code error;
  std::set<std::filesystem::path> files;
  for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
    if (entry.is_regular_file(error) && !entry.path().filename().string().starts_with('.')) files.insert(entry.path());
  }
  std::array<IdxPair, 2> pairs;
  for (const std::filesystem::path& path : files) {
    // torchvision keeps each file both packed and unpacked.
    if (path.extension() == ".gz" && files.contains(path.parent_path() / path.stem())) continue;
    const std::string name = lower_case(path.filename().string());
    const auto says = [&](const char* word) { return name.find(word) != std::string::npos; };
    std::optional<int> rank = idx_rank(path);
    // Reading a file that is named as IDX but does not start so reports what is wrong with it.
    if (!rank && (name.ends_with("-ubyte") || name.ends_with("-ubyte.gz"))) rank = std::ssize(read_idx(path).shape);
    if (!rank || (*rank != 1 && *rank != 3)) continue;
    IdxPair& pair = pairs[!says("train") && (says("t10k") || says("test") || says("val")) ? 1 : 0];
    std::filesystem::path& place = rank == 3 ? pair.images : pair.labels;
    if (!place.empty()) {
      throw InputError("{} and {} are for the same part of the data; keep one data set in the folder", place.string(),
                       path.string());
    }
    place = path;
  }
  return pairs;
}

}  // namespace

std::optional<DataParts> open_idx_folder(const std::filesystem::path& folder, const DataRequest& request) {
  const auto open_pair = [&](const IdxPair& pair) -> std::unique_ptr<Dataset> {
    if (pair.images.empty() && pair.labels.empty()) return nullptr;
    if (pair.labels.empty()) throw InputError("{} has no IDX file of labels beside it", pair.images.string());
    if (pair.images.empty()) throw InputError("{} has no IDX file of images beside it", pair.labels.string());
    return make_idx_data(read_idx(pair.images), read_idx(pair.labels), request);
  };
  const std::array<IdxPair, 2> pairs = find_idx_files(folder);
  DataParts parts{open_pair(pairs[0]), open_pair(pairs[1])};
  if (parts.train || parts.held_out) return parts;
  // Where torchvision puts them.
  std::error_code ignored;
  return std::filesystem::is_directory(folder / "raw", ignored) ? open_idx_folder(folder / "raw", request)
                                                                : std::nullopt;
}

}  // namespace soybean
