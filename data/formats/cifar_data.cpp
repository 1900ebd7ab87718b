#include <array>
#include <set>

#include "data/formats/pixel_data.h"
#include "engine/core/file.h"
#include "engine/core/text.h"

namespace soybean {
namespace {

constexpr int64_t kCifarSide = 32;
constexpr int64_t kCifarArea = kCifarSide * kCifarSide;
/// A label, then the red, green and blue planes.
constexpr int64_t kCifarRecordBytes = 1 + 3 * kCifarArea;
constexpr size_t kMaxCifarBatchBytes = size_t{1} << 30U;

std::vector<std::string> read_cifar_names(const std::filesystem::path& path) {
  std::vector<std::string> names;
  if (std::error_code ignored; !std::filesystem::exists(path, ignored)) return names;
  for (std::string line : split_text(read_text_file(path, 1 << 16), '\n')) {
    if (line.ends_with('\r')) line.pop_back();
    if (!line.empty()) names.push_back(printable(line));
  }
  return names;
}

std::unique_ptr<Dataset> read_cifar_batches(const std::set<std::filesystem::path>& files, size_t classes,
                                            const DataRequest& request) {
  if (files.empty()) return nullptr;
  const std::string source = files.size() == 1 ? *files.begin() : files.begin()->parent_path();
  PixelArrays arrays{source, source, kCifarSide, kCifarSide, 3, {}, {}};
  for (const std::filesystem::path& path : files) {
    const std::string bytes = read_text_file(path, kMaxCifarBatchBytes);
    if (bytes.empty() || bytes.size() % kCifarRecordBytes != 0) {
      throw InputError(
          "{} is truncated or damaged: its {} bytes are not whole records of {}. Download or copy it again.",
          path.string(), format_count(std::ssize(bytes)), format_count(kCifarRecordBytes));
    }
    for (size_t record = 0; record < bytes.size(); record += kCifarRecordBytes) {
      if (arrays.labels.emplace_back(bytes[record]) >= classes) {
        throw InputError("{}: record {} has label {}, but there are {} classes", path.string(),
                         record / kCifarRecordBytes, arrays.labels.back(), classes);
      }
      for (int64_t i = 0; i < 3 * kCifarArea; ++i)
        arrays.pixels.push_back(bytes[record + 1 + i % 3 * kCifarArea + i / 3]);
    }
  }
  return make_pixel_data(std::move(arrays), request);
}

}  // namespace

std::optional<DataParts> open_cifar_folder(const std::filesystem::path& folder, const DataRequest& request) {
  std::array<std::set<std::filesystem::path>, 2> files;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
    const std::string name = entry.path().filename();
    if (!entry.is_regular_file(error)) continue;
    if (name == "data_batch_1") {
      throw InputError("{} is CIFAR-10's Python version, which is pickled; download its binary version",
                       folder.string());
    }
    if (name.starts_with("data_batch") && name.ends_with(".bin")) files[0].insert(entry.path());
    if (name == "test_batch.bin") files[1].insert(entry.path());
  }
  if (files[0].empty() && files[1].empty()) {
    const std::filesystem::path inner = folder / "cifar-10-batches-bin";
    return std::filesystem::is_directory(inner, error) ? open_cifar_folder(inner, request) : std::nullopt;
  }
  std::vector<std::string> names = read_cifar_names(folder / "batches.meta.txt");
  const size_t classes = names.empty() ? 10 : names.size();
  return DataParts{read_cifar_batches(files[0], classes, request), read_cifar_batches(files[1], classes, request),
                   std::move(names)};
}

}  // namespace soybean
