#include <array>
#include <set>

#include "data/formats/formats.h"
#include "data/formats/image_list.h"
#include "data/formats/pixel_data.h"
#include "engine/core/file.h"
#include "engine/core/text.h"

namespace soybean {
namespace {

constexpr int64_t kCifarSide = 32;
constexpr int64_t kCifarArea = kCifarSide * kCifarSide;
constexpr size_t kMaxCifarBatchBytes = size_t{1} << 30U;

std::vector<std::string> read_cifar_names(const std::filesystem::path& path) {
  std::vector<std::string> names;
  if (std::error_code ignored; !std::filesystem::exists(path, ignored)) return names;
  for (std::string line : split_text(read_text_file(path, 1 << 16), '\n')) {
    if (line.ends_with('\r')) line.pop_back();
    if (!line.empty()) names.push_back(printable(composed(line)));
  }
  return names;
}

/// A record is `labels` bytes, of which the last and finest counts, then the red, green and blue planes.
std::unique_ptr<Dataset> read_cifar_batches(const std::set<std::filesystem::path>& files, int64_t labels,
                                            int64_t classes, const DataRequest& request) {
  if (files.empty()) return nullptr;
  const int64_t record_bytes = labels + 3 * kCifarArea;
  const std::string source = files.size() == 1 ? *files.begin() : files.begin()->parent_path();
  PixelArrays arrays{source, source, kCifarSide, kCifarSide, 3, {}, {}};
  for (const std::filesystem::path& path : files) {
    const std::string bytes = read_text_file(path, kMaxCifarBatchBytes);
    if (bytes.empty() || bytes.size() % record_bytes != 0) {
      throw InputError(
          "{} is truncated or damaged: its {} bytes are not whole records of {}. Download or copy it again.",
          path.string(), format_count(std::ssize(bytes)), format_count(record_bytes));
    }
    for (size_t record = 0; record < bytes.size(); record += record_bytes) {
      if (arrays.answers.labels.emplace_back(static_cast<uint8_t>(bytes[record + labels - 1])) >= classes) {
        throw InputError("{}: record {} has label {}, but there are {} classes", path.string(), record / record_bytes,
                         arrays.answers.labels.back(), classes);
      }
      for (int64_t i = 0; i < 3 * kCifarArea; ++i)
        arrays.pixels.push_back(bytes[record + labels + i % 3 * kCifarArea + i / 3]);
    }
  }
  return make_pixel_data(std::move(arrays), request);
}

}  // namespace

std::optional<DataParts> open_cifar_folder(const std::filesystem::path& folder, const DataRequest& request) {
  std::error_code ignored;
  const auto has = [&](const char* name) { return is_regular_file(folder / name, ignored); };
  if (has("data_batch_1") || (has("meta") && has("train"))) {
    throw InputError("{} is CIFAR-{}'s Python version, which is pickled; download its binary version", folder.string(),
                     has("meta") ? 100 : 10);
  }
  // Other data sets have a train.bin too.
  const auto has_records = [&](const char* name) {
    return has(name) && file_size(folder / name, ignored) % (2 + 3 * kCifarArea) == 0;
  };
  const bool is_hundred = has("fine_label_names.txt") || has_records("train.bin") || has_records("test.bin");
  std::array<std::set<std::filesystem::path>, 2> files;
  for (const std::filesystem::directory_entry& entry : visible_entries(folder)) {
    const std::string name = entry.path().filename();
    if (!entry.is_regular_file(ignored)) continue;
    if (matches_pattern(is_hundred ? "train.bin" : "data_batch*.bin", name)) files[0].insert(entry.path());
    if (name == (is_hundred ? "test.bin" : "test_batch.bin")) files[1].insert(entry.path());
  }
  if (files[0].empty() && files[1].empty()) {
    for (const char* inner : {"cifar-10-batches-bin", "cifar-100-binary", "cifar-10-batches-py", "cifar-100-python"}) {
      if (is_directory(folder / inner, ignored)) return open_cifar_folder(folder / inner, request);
    }
    return std::nullopt;
  }
  std::vector<std::string> names =
      read_cifar_names(folder / (is_hundred ? "fine_label_names.txt" : "batches.meta.txt"));
  const int64_t labels = is_hundred ? 2 : 1;
  const int64_t classes = !names.empty() ? std::ssize(names) : is_hundred ? 100 : 10;
  DataParts parts{read_cifar_batches(files[0], labels, classes, request),
                  read_cifar_batches(files[1], labels, classes, request), std::move(names)};
  parts.is_test = true;
  return parts;
}

}  // namespace soybean
