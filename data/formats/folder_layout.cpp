#include "data/formats/folder_layout.h"

#include <algorithm>
#include <set>

#include "data/formats/image_list.h"
#include "data/formats/names.h"
#include "data/image/image_file.h"
#include "engine/core/file.h"
#include "engine/core/text.h"

namespace soybean {
namespace {

namespace fs = std::filesystem;

/// It stops at the first that it finds, so it is quick on a large folder.
bool has_images(const fs::path& folder, int depth = 8) {
  return std::ranges::any_of(visible_entries(folder), [&](const fs::directory_entry& entry) {
    std::error_code ignored;
    return entry.is_directory(ignored) ? depth > 0 && has_images(entry.path(), depth - 1)
                                       : is_meant_as_image(entry.path());
  });
}

bool has_own_images(const fs::path& folder) { return has_images(folder, 0); }

DataSplit split_of(const fs::path& folder) { return split_named(folder.filename().string()); }

bool names_no_class(const fs::path& folder) {
  const std::vector<std::string> words = words_in(folder.filename().string());
  return !words.empty() && std::ranges::all_of(words, [](const std::string& word) {
    return split_named(word) != DataSplit::None ||
           is_among(word, "image images img imgs set seg unknown unlabeled unlabelled");
  });
}

/// The place among the usual names for held-out data, and after those the others for validation and for testing.
int64_t held_out_rank(const fs::path& folder) {
  const std::vector<std::string> usual = {"val", "valid", "validation", "test"};
  const int64_t place = std::ranges::find(usual, lower_case(folder.filename().string())) - usual.begin();
  return place < 4 ? place : split_of(folder) == DataSplit::Validation ? 4 : 5;
}

std::set<std::string> inner_names(const fs::path& folder) {
  std::set<std::string> names;
  for (const fs::path& inner : visible_folders(folder)) names.insert(class_name(inner));
  return names;
}

std::string file_names(const std::vector<fs::path>& paths) {
  std::vector<std::string> names(paths.size());
  std::ranges::transform(paths, names.begin(), class_name);
  return join_some(names);
}

}  // namespace

std::string class_name(const fs::path& folder) { return printable(composed(folder.filename().string())); }

FolderLayout::FolderLayout(fs::path folder) : path(std::move(folder)) {
  for (const fs::directory_entry& entry : visible_entries(path)) {
    const std::string name = lower_case(entry.path().filename().string());
    if (std::error_code ignored; entry.is_directory(ignored)) {
      if (has_images(entry.path())) folders.push_back(entry.path());
    } else if ((has_extension(name, ".csv .tsv") && name.find("submission") == std::string::npos) ||
               name.ends_with("_annotations.txt")) {
      tables.push_back(entry.path());
    }
  }
}

bool FolderLayout::lacks_classes(int depth) const {
  return depth > 0 && std::ranges::all_of(folders, [&](const fs::path& folder) {
           // An archive of "photos" may unpack as photos/photos.
           const bool repeats = folders.size() == 1 && folder.filename() == path.filename();
           return (repeats || names_no_class(folder)) && FolderLayout(folder).lacks_classes(depth - 1);
         });
}

std::optional<fs::path> FolderLayout::wrapped(const std::vector<std::string>& known) const {
  if (folders.size() != 1 || std::ranges::count(known, class_name(folders.front())) > 0) return std::nullopt;
  // Beside its own classes, an archive may have a picture or two.
  const FolderLayout inner(folders.front());
  const bool has_labels = inner.folders.size() > 1 || !inner.tables.empty();
  return has_labels || !has_own_images(inner.path) ? std::optional(inner.path) : std::nullopt;
}

std::optional<FolderLayout::Splits> FolderLayout::splits() const {
  if (folders.size() < 2) return std::nullopt;
  Splits found;
  std::vector<fs::path> trains;
  int64_t others = 0;
  for (const fs::path& folder : folders) {
    const DataSplit split = split_of(folder);
    if (split == DataSplit::None) {
      ++others;
    } else {
      (split == DataSplit::Train ? trains : found.held_out).push_back(folder);
    }
    if (lower_case(folder.filename().string()) == "train") found.train = folder;
  }
  std::ranges::stable_sort(found.held_out, {}, held_out_rank);
  // Such as test_positive and test_negative, or train and not_train.
  const auto is_like_first = [&](const fs::path& folder) {
    return split_of(folder) == split_of(folders.front()) && has_own_images(folder);
  };
  if (std::ranges::all_of(folders, is_like_first)) return std::nullopt;
  const fs::path train = found.train.empty() && !trains.empty() ? trains.front() : found.train;
  std::ranges::copy_if(folders, std::back_inserter(found.left_out), [&](const fs::path& folder) {
    return folder != train && split_of(folder) != DataSplit::Test &&
           (found.held_out.empty() || folder != found.held_out.front());
  });

  if (trains.empty()) return others == 0 ? std::optional(found) : std::nullopt;
  const bool is_plain = !found.train.empty();
  if (is_plain && !found.held_out.empty() && held_out_rank(found.held_out.front()) < 4) return found;
  found.train = train;

  // Beside "bus" and "car", "train" is a class, and so is "bullet train".
  if (others > 0 && (has_own_images(found.train) || (!is_plain && inner_names(found.train).size() < 2)))
    return std::nullopt;
  if (others > 2 && found.held_out.empty()) return std::nullopt;
  if (!is_plain && trains.size() > 1)
    throw InputError(
        "{} has several folders for training: {}. Give one of them as --data, and any held-out part as --val.",
        path.string(), file_names(trains));
  if (!found.held_out.empty()) return found;
  throw InputError(
      "{} has {}/ beside folders that are neither val/ nor test/. Give {} as --data, and any held-out part as --val.",
      path.string(), class_name(found.train), found.train.string());
}

std::vector<fs::path> FolderLayout::class_folders(std::vector<std::string>& warnings) const {
  std::set<std::string> names;
  for (const fs::path& folder : folders) names.insert(class_name(folder));
  std::vector<fs::path> classes = visible_folders(path);
  std::vector<std::set<std::string>> contents;
  for (const fs::path& folder : folders) {
    std::set<std::string> inner = inner_names(folder);
    const auto siblings = std::ranges::count_if(
        inner, [&](const std::string& name) { return name != class_name(folder) && names.contains(name); });
    if (siblings < 2 || 2 * siblings <= std::ssize(inner) || has_own_images(folder)) {
      if (split_of(folder) != DataSplit::None && inner.size() > 1 && !has_own_images(folder))
        warnings.push_back(fmt::format(
            "{} is taken as one class. If its own folders are the classes, give it as --data.", folder.string()));
      contents.push_back(std::move(inner));
      continue;
    }
    warnings.push_back(
        fmt::format("{} has the other classes again, as when an archive is unpacked into itself, so it is left out",
                    folder.string()));
    std::erase(classes, folder);
  }
  if (contents.size() > 1 && contents.front().size() > 1 &&
      std::ranges::count(contents, contents.front()) == std::ssize(contents)) {
    warnings.push_back(
        fmt::format("the classes are taken to be {}, but each of those has the same folders: {}. If these are the "
                    "classes, give one of the former as --data and another as --val. If they are splits, move them "
                    "above the classes, or all are trained on.",
                    file_names(folders), join_some({contents.front().begin(), contents.front().end()})));
  }
  if (!tables.empty())
    warnings.push_back(
        fmt::format("the classes are the sub-folders of {}. To take the labels from {}, give that as --data.",
                    path.string(), tables.front().string()));
  return classes;
}

}  // namespace soybean
