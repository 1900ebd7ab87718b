#include <algorithm>
#include <map>

#include "data/formats/image_list.h"
#include "data/image/image_file.h"
#include "engine/core/text.h"

namespace soybean {
namespace {

std::vector<std::filesystem::path> visible_folders(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> folders;
  for (const std::filesystem::directory_entry& entry : visible_entries(folder)) {
    if (std::error_code ignored; entry.is_directory(ignored)) folders.push_back(entry.path());
  }
  return folders;
}

/// It stops at the first that it finds, so it is quick on a large folder.
bool has_images(const std::filesystem::path& folder, int depth = 8) {
  return std::ranges::any_of(visible_entries(folder), [&](const std::filesystem::directory_entry& entry) {
    std::error_code ignored;
    return entry.is_directory(ignored) ? depth > 0 && has_images(entry.path(), depth - 1)
                                       : is_meant_as_image(entry.path());
  });
}

/// A folder for each class, as the training part; or nothing if they hold no images.
std::optional<DataParts> open_classes(const std::filesystem::path& root, const DataRequest& request) {
  // UTF-8's byte order is that of its code points, by which Python sorts.
  const std::vector<std::filesystem::path> folders = visible_folders(root);
  const auto images = std::make_shared<ImageList>(root / "");
  for (int label = 0; label < std::ssize(folders); ++label) images->add_folder(folders[label], label);
  if (images->size() == 0) return std::nullopt;
  DataParts parts;
  parts.skipped = images->check(request);
  if (images->size() == 0)
    throw InputError("all the images in {} are bad, such as {}", root.string(), parts.skipped.front());

  std::vector<std::string> dangling = images->dangling();
  for (const std::filesystem::directory_entry& entry : visible_entries(root)) {
    if (is_dangling(entry)) dangling.push_back(entry.path());
  }
  if (!dangling.empty())
    parts.warnings.push_back("these links lead to nothing, and are left out: " + join_some(dangling));

  std::vector<int64_t> labels(folders.size(), -1);
  for (int64_t i = 0; i < images->size(); ++i) labels[images->label(i)] = 0;
  for (size_t i = 0; i < folders.size(); ++i) {
    if (labels[i] < 0) {
      parts.warnings.push_back(fmt::format("{} has no images, so it is not a class", folders[i].string()));
      continue;
    }
    labels[i] = std::ssize(parts.classes);
    parts.classes.push_back(printable(folders[i].filename().string()));
  }
  parts.train = make_image_data(root, images, request, std::move(labels));
  return parts;
}

DataParts open_part(const std::filesystem::path& folder, const DataRequest& request) {
  std::optional<DataParts> parts = open_classes(folder, request);
  if (parts) return std::move(*parts);
  throw InputError("{} has no sub-folders of images. Make one for each class, or give only the other part as --data.",
                   folder.string());
}

}  // namespace

std::optional<DataParts> open_image_folder(const std::filesystem::path& folder, const DataRequest& request) {
  std::map<std::string, std::filesystem::path> by_name;
  for (const std::filesystem::path& path : visible_folders(folder))
    by_name.emplace(lower_case(path.filename().string()), path);
  if (!by_name.contains("train")) return open_classes(folder, request);
  std::erase_if(by_name, [](const auto& entry) { return entry.first != "train" && !has_images(entry.second); });
  if (by_name.size() == 1) return open_part(by_name["train"], request);
  std::optional<std::filesystem::path> held_out;
  for (const char* name : {"test", "validation", "valid", "val"}) {
    if (by_name.contains(name)) held_out = by_name[name];
  }
  // Beside "bus" and "car", "train" is a class.
  if (!held_out && (by_name.size() > 3 || has_images(by_name["train"], 0))) return open_classes(folder, request);
  if (!held_out) {
    throw InputError(
        "{} has train/ beside folders that are neither val/ nor test/. Give {} as --data, and any held-out part as "
        "--val.",
        folder.string(), by_name["train"].string());
  }

  DataParts val = open_part(*held_out, request);
  if (request.held_out_only) {
    // Where the weights have no names, the labels are those that training would have given.
    std::vector<std::string> names;
    for (const std::filesystem::path& path : visible_folders(by_name["train"])) {
      if (has_images(path)) names.push_back(printable(path.filename().string()));
    }
    for (const std::string& name : val.classes) {
      if (std::ranges::count(names, name) == 0) names.push_back(name);
    }
    val.held_out = match_classes(std::move(val.train), val.classes, names, "");
    val.classes = std::move(names);
    return val;
  }
  DataParts parts = open_part(by_name["train"], request);
  parts.held_out = match_classes(std::move(val.train), val.classes, parts.classes, by_name["train"].string());
  parts.add_notes_of(val);
  return parts;
}

}  // namespace soybean
